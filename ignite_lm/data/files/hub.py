"""The files of a data set on the Hugging Face hub."""

from pathlib import Path, PurePosixPath

import huggingface_hub

from ignite_lm import console
from ignite_lm.errors import InputError, first_line

_TIMEOUT = 5  # seconds


class HubUnavailable(InputError):
    pass


class Repository:
    def __init__(self, spec: str) -> None:
        self.spec = spec
        self.name, _, self.config = spec.removeprefix("hf:").partition(":")
        self._api = huggingface_hub.HfApi()
        self._offline: Path | None = None

    def _unavailable(self, error: Exception) -> HubUnavailable:
        return HubUnavailable(
            f"The hub does not give the data set {self.name}: {first_line(error)}. "
            "Check its name, the network and `hf auth login`, or give local files to --data."
        )

    def _listing(self) -> list[str]:
        try:
            info = self._api.dataset_info(self.name, timeout=_TIMEOUT)
        except Exception as error:  # the client lets its transport's errors through
            try:
                # It asks for no file, or a copy of one config would count as incomplete.
                local = self._api.snapshot_download(
                    self.name, repo_type="dataset", local_files_only=True, allow_patterns=[]
                )
            except Exception:
                raise self._unavailable(error) from None
            self._offline = Path(str(local))
            console.notice(f"The hub cannot be reached. Using the copy of {self.name} in its cache.")
            return [p.relative_to(self._offline).as_posix() for p in self._offline.rglob("*") if p.is_file()]
        return [sibling.rfilename for sibling in info.siblings or []]

    def files(self) -> list[PurePosixPath]:
        """Those of the chosen config, which the hub keeps in a folder of that name."""
        paths = [PurePosixPath(name) for name in self._listing() if ".." not in name.split("/")]
        plain = {"data", "train", "valid", "val", "dev", "validation", "test"}
        tables = [path for path in paths if path.suffix in (".parquet", ".jsonl", ".json", ".csv", ".gz")]
        configs = sorted({part for path in tables for part in path.parts[:-1]} - plain)
        if self.config in configs:
            return [path for path in paths if self.config in path.parts[:-1]]
        if self.config not in ("", "default") or len(configs) > 1:
            raise (HubUnavailable if self._offline else InputError)(
                f"{self.spec}: choose a config, as hf:{self.name}:CONFIG. "
                f"It has {console.some(configs, 20) or 'none, so leave that part out'}."
            )
        return paths

    def download(self, files: list[PurePosixPath]) -> list[Path]:
        if self._offline:
            return [self._offline / file for file in files]
        try:
            # By snapshot, so that the cache remembers the revision for a later run with no network.
            names = [str(file) for file in files]
            folder = self._api.snapshot_download(self.name, repo_type="dataset", allow_patterns=names)
        except Exception as error:
            raise self._unavailable(error) from None
        return [Path(str(folder), name) for name in names]
