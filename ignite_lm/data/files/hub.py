"""Data sets on the Hugging Face hub. `datasets` lists their files, which are then read as any others."""

import re
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

import huggingface_hub

from ignite_lm import console
from ignite_lm.config.groups import PretrainingOptions
from ignite_lm.config.schema import LONGEST_PLANNED, Config
from ignite_lm.data.cache import Cache, digest
from ignite_lm.data.files import names, records, text_encoding
from ignite_lm.errors import InputError, first_line
from ignite_lm.store import atomic

WIKITEXT = {
    f"wikitext-{size}{raw}{version}": f"hf:Salesforce/wikitext:wikitext-{size}{raw}-v1"
    for size in (2, 103)
    for raw in ("", "-raw")
    for version in ("", "-v1")
}
_SPEC = re.compile(r"hf:(?P<name>[\w.-]+(/[\w.-]+)?)(:(?P<config>[^:]*))?(:(?P<split>[^:]*))?")
_URL = re.compile(r"hf://datasets/([^@]+)@([0-9a-f]{40})/(.+)")
_IN_THE_CACHE = re.compile(r"datasets--([^/]+)/snapshots/([0-9a-f]{40})/(.+)")
_CHARACTERS_A_TOKEN = 6  # more than tokenizers reach, so that the text does not run out


class HubUnavailable(InputError):
    pass


class HubFile(NamedTuple):
    repository: str
    commit: str
    name: str

    def download(self) -> Path:
        try:
            return Path(
                huggingface_hub.hf_hub_download(
                    self.repository, self.name, repo_type="dataset", revision=self.commit
                )
            )
        except Exception as error:  # the client lets its transport's errors through
            raise _refusal(self.repository, error) from None


def _refusal(name: str, error: Exception) -> InputError:
    # Where `datasets` has looked for a local folder too, the hub's part comes last.
    cause = first_line(error).rpartition("either: ")[2].split(". ")[0].rstrip(".")
    return HubUnavailable(
        f"The hub does not give the data set {name} ({console.excerpt(cause, 200)}). "
        "Check the name, the network and `hf auth login`, or give local files to --data."
    )


def is_named_by(spec: str) -> bool:
    return spec.startswith("hf:") or (spec in WIKITEXT and not Path(spec).exists())


def place_of(path: Path) -> HubFile | None:
    """Of a file in the hub's cache."""
    found = _IN_THE_CACHE.search(path.as_posix())
    return HubFile(found[1].replace("--", "/"), found[2], found[3]) if found else None


def _listing(
    spec: str, name: str, config: str | None, revision: str | None, cache: Cache
) -> dict[str, list[str]]:
    """The addresses of each split's files. They are kept, for a start without the hub."""
    kept = cache.root / "hub" / digest(name, config, revision)
    if spec in WIKITEXT and kept.is_file():
        return atomic.read_json(kept)
    if Path(name).exists():  # `datasets` would read that in its place
        raise InputError(
            f"{spec} is also a folder here. Give --data {name} for that, or start from elsewhere."
        )
    import datasets

    try:
        found = datasets.load_dataset_builder(name, config, revision=revision).config.data_files
        if found is None:  # it has fallen back on tables of its own
            raise ConnectionError("No answer")
        atomic.write_json(kept, {str(split): list(files) for split, files in found.items()})
    except Exception as error:
        if kept.is_file():
            console.remark(f"The hub does not give {name} now. Using the copy in its cache.")
        elif isinstance(error, ValueError):
            said = console.excerpt(str(error), 400)
            raise InputError(f"{spec}: {said} Name one as hf:{name}:CONFIG.") from None
        else:
            raise _refusal(name, error) from None
    return atomic.read_json(kept)


def _meant(spec: str, own: Sequence[str], split: str) -> str | None:
    """The data set's name for one of our three splits."""
    exact = [name for name in own if names.split_in(name, alone=True) == split and name.isalpha()]
    found = exact or [name for name in own if names.split_in(name, alone=False) == split]
    if len(found) > 1 and (split == "train" or exact or not any(map(str.isalpha, own))):
        raise InputError(
            f"{spec} has the splits {console.some(own, 20)}. Name those that you mean, "
            f"as in --{split} hf:OWNER/NAME:CONFIG:{found[0]}."
        )
    return found[0] if len(found) == 1 else None


def _rows_needed(config: Config, split: str) -> float | None:
    """Or for running text, the characters. A budget chooses its sizes only once it has seen the text."""
    is_planned = bool(PretrainingOptions.of(config).budget)
    needed: float | None = config.eval_limit
    if split == "train":
        knows_batch = not is_planned or "batch_size" in config.chosen
        trained = config.max_steps * config.batch_size if config.max_steps and knows_batch else None
        needed = min(filter(None, (config.train_limit, trained)), default=None)
        for size in (config.valid_size or 0.05, config.test_size) if needed else ():
            needed = needed and (needed + size if size >= 1 else needed / (1 - size))
    length = LONGEST_PLANNED if is_planned and "max_length" not in config.chosen else config.max_length
    return needed * length * _CHARACTERS_A_TOKEN if needed and config.reads_running_text else needed


def _sizes(path: Path, config: Config) -> Iterator[int]:
    """Of each row, in the unit of `_rows_needed`."""
    if config.reads_running_text and not records.is_table(path, config.encoding):
        yield from map(len, text_encoding.lines(path, config.encoding))
        return
    for record in records.read_records(path, records.Reading.of(config)):
        yield max(len(str(cell)) for cell in record.fields.values()) if config.reads_running_text else 1


def _download(urls: list[str], split: str, config: Config) -> list[Path]:
    """All the files, or the first few if a limit or --max-steps uses no more."""
    files = [HubFile(*match.groups()) for url in urls if (match := _URL.fullmatch(url))]
    needed, paths = _rows_needed(config, split), []
    for file in console.watched(f"Downloading the {split} split", files, len(files), "file"):
        paths.append(file.download())
        if needed is None or len(paths) == len(files):
            continue
        for size in _sizes(paths[-1], config):
            needed -= size
            if needed <= 0:
                console.remark(
                    f"The first {len(paths):,} of the {len(files):,} {split} files are enough for this run."
                )
                return paths
    return paths


def fetch(
    spec: str, wanted: Sequence[str], alone: bool, config: Config
) -> tuple[dict[str, list[Path]], list[str]]:
    """The files of the `wanted` splits, and the data set's other splits. With `alone`, one must be found."""
    revision = re.search("@([^:]+)", spec)
    if not (named := _SPEC.fullmatch(re.sub("@[^:]+", "", WIKITEXT.get(spec, spec)))):
        raise InputError(f"{spec} names no data set. Write it as hf:OWNER/NAME[:CONFIG[:SPLIT]][@REVISION].")
    own = _listing(
        spec,
        named["name"],
        named["config"] or None,
        revision[1] if revision else None,
        Cache(config.cache_dir),
    )
    asked, takes_one = named["split"], alone or "train" in wanted
    if not asked and len(own) == 1 and (alone or not names.split_in(next(iter(own)), alone=False)):
        asked = next(iter(own))
    if asked:
        chosen = {wanted[0]: asked} if asked in own and takes_one else {}
    else:
        chosen = {split: name for split in wanted if (name := _meant(spec, list(own), split))}
    if takes_one and not chosen:
        raise InputError(f"{spec} has no split {asked or wanted[0]}, only {console.some(own, 20)}. Name one.")
    unused = [] if asked else [name for name in own if name not in chosen.values()]
    return {split: _download(own[name], split, config) for split, name in chosen.items()}, unused
