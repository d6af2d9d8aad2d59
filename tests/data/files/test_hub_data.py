"""Hub data sets, from a stand-in on 127.0.0.1 with the real hub's layout."""

import hashlib
import json
import shutil
import threading
import types
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path, PurePosixPath
from urllib.parse import parse_qs, unquote, urlparse

import datasets
import pytest
import yaml
from huggingface_hub import constants

import tiny
from ignite_lm import InputError
from sample_files import OBJECTS, parquet


def lines(split):
    return [{"text": text} for text in ["", f" = {split} = \n", "", " red fox runs . \n"]]


def pairs(split):
    return [row | {"target": f"{row['target']} {split}"} for row in OBJECTS]


REPOSITORIES = {
    "Salesforce/wikitext": {
        f"{config}/{split}-0000{shard}-of-0000{shards}.parquet": parquet(lines(split) * size)
        for config, size in (("wikitext-2-v1", 10), ("wikitext-2-raw-v1", 20))
        for split, shards in (("train", 2), ("validation", 1), ("test", 1))
        for shard in range(shards)
    },
    "some/pairs": {
        f"data/{split}-00000-of-00001.parquet": parquet(pairs(split)) for split in ("train", "validation")
    },
}


def commit(files):
    return hashlib.sha1(repr(files).encode()).hexdigest()


def shards(pattern, count, word):
    text = f"{word} {' '.join(tiny.WORDS)}"
    names = map(pattern.format, range(count))
    return {name: parquet([{"text": f"{text} {n}", "id": name} for n in range(40)]) for name in names}


def card(*configs):
    return {"README.md": f"---\n{yaml.safe_dump({'configs': list(configs)})}---\n# A card".encode()}


def config(name, **splits):
    return {"config_name": name, "data_files": [{"split": s, "path": path} for s, path in splits.items()]}


REPOSITORIES["Salesforce/wikitext"] |= card(
    *(
        config(name, **{split: f"{name}/{split}-*" for split in ("train", "validation", "test")})
        for name in ("wikitext-2-raw-v1", "wikitext-2-v1")
    )
)
CHATS = ("train_sft", "test_sft", "train_gen", "test_gen")
REPOSITORIES |= {
    "like/ultrachat": card(config("default", **{split: f"data/{split}-*" for split in CHATS}))
    | {
        f"data/{split}-00000-of-00001-a3ec.parquet": parquet(pairs(split) * (1 + at))
        for at, split in enumerate(CHATS)
    },
    "like/stories": card(config("default", train="data/train-*", validation="data/validation-*"))
    | shards("data/train-0000{}-of-00004-2d5a.parquet", 4, "once")
    | shards("data/validation-0000{}-of-00001-869c.parquet", 1, "twice")
    | {"Stories-train.txt": b"other", "StoriesV2-train.txt": b"other", "Stories-valid.txt": b"other"},
    "like/fineweb": card(config("default", train="data/*/*"), config("sample-10BT", train="sample/10BT/*"))
    | shards("data/CC-2013/00{}.parquet", 2, "crawl")
    | shards("sample/10BT/00{}.parquet", 2, "ten")
    | shards("sample/100BT/00{}.parquet", 2, "hundred"),
    "like/c4": card(
        config("en", train="en/c4-train.*.parquet", validation="en/c4-validation.*.parquet"),
        config("de", train="multi/c4-de.*.parquet", validation="multi/c4-de-validation.*.parquet"),
    )
    | shards("en/c4-train.0000{}-of-00008.parquet", 8, "english")
    | shards("en/c4-validation.0000{}-of-00002.parquet", 2, "british")
    | shards("multi/c4-de.0000{}-of-00002.parquet", 2, "deutsch")
    | shards("multi/c4-de-validation.0000{}-of-00001.parquet", 1, "schweiz")
    | shards("multi/c4-fr.0000{}-of-00002.parquet", 2, "autre"),
}


class Hub(BaseHTTPRequestHandler):
    """`NAME@REVISION` in the server's repositories is that revision of one."""

    def answer(self):
        url = urlparse(self.path)
        parts = unquote(url.path).removeprefix("/api").split("/")[2:]
        name, action, asked, inside = "/".join(parts[:2]), parts[2:3], parts[3:4], "/".join(parts[4:])
        versions = {
            key: files for key, files in self.server.repositories.items() if key.split("@")[0] == name
        }
        key = name if asked in ([], ["main"]) else f"{name}@{asked[0]}"
        files = versions.get(key) or next(
            (each for each in versions.values() if [commit(each)] == asked), None
        )
        self.commit = commit(files or {})
        if files is None:
            return None
        if action == ["resolve"]:
            self.error = "EntryNotFound"
            self.server.fetched += [inside] * (self.command == "GET")
            return None if inside in self.server.broken else files.get(inside)
        entries = {
            path: {"type": "file", "path": path, "size": len(own), "oid": ""} for path, own in files.items()
        }
        for folder in {str(parent) for path in files for parent in PurePosixPath(path).parents[:-1]}:
            entries[folder] = {"type": "directory", "path": folder, "oid": ""}
        if action == ["paths-info"]:
            asked = parse_qs(self.rfile.read(int(self.headers["Content-Length"])).decode())["paths"]
            return json.dumps([entries[path] for path in asked if path in entries]).encode()
        if action == ["tree"]:
            deep = "recursive=true" in url.query.lower()
            below = {
                path: path.removeprefix(f"{inside}/")
                for path in entries
                if not inside or path.startswith(f"{inside}/")
            }
            return json.dumps([entries[path] for path in below if deep or "/" not in below[path]]).encode()
        return json.dumps({"id": name, "sha": self.commit}).encode()

    def do_HEAD(self):
        self.error = "RepoNotFound"
        body = self.answer()
        self.send_response(self.server.status or (404 if body is None else 200))
        if body is None:
            self.send_header("X-Error-Code", self.error)
        self.send_header("Retry-After", "0")
        self.send_header("Content-Length", len(body or b""))
        self.send_header("ETag", f'"{hashlib.sha1(body or b"").hexdigest()}"')
        self.send_header("X-Repo-Commit", self.commit)
        self.end_headers()
        return body or b""

    def do_GET(self):
        self.wfile.write(self.do_HEAD())

    do_POST = do_GET

    def log_message(self, *arguments):
        pass


@pytest.fixture
def hub(monkeypatch, tmp_path):
    with ThreadingHTTPServer(("127.0.0.1", 0), Hub) as server:
        server.repositories, server.fetched, server.broken = dict(REPOSITORIES), [], []
        server.status = None  # of every answer
        monkeypatch.setenv("IGNITE_LM_CACHE", str(tmp_path / "cache"))
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        address = f"http://127.0.0.1:{server.server_port}"
        template = constants.HUGGINGFACE_CO_URL_TEMPLATE.replace(constants.ENDPOINT, address)
        monkeypatch.setattr(constants, "HUGGINGFACE_CO_URL_TEMPLATE", template)
        monkeypatch.setattr(constants, "ENDPOINT", address)
        monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path / "hub"))
        monkeypatch.setattr(constants, "HF_HUB_OFFLINE", False)
        monkeypatch.setattr(datasets.config, "HF_ENDPOINT", address)
        monkeypatch.setattr(datasets.config, "HF_DATASETS_CACHE", tmp_path / "datasets")
        for name in (
            "HF_HUB_OFFLINE",
            "USE_PARQUET_EXPORT",
            "HF_UPDATE_DOWNLOAD_COUNTS",
        ):  # two ask other hosts
            monkeypatch.setattr(datasets.config, name, False)
        monkeypatch.setenv("no_proxy", "127.0.0.1")
        yield server
        server.shutdown()


def test_wikitext_is_the_default_and_its_blank_rows_are_lines(hub):
    run = tiny.fit(data=None)
    assert run.config.data == "wikitext-2" and len(run._workload.data_source.splits.files["train"]) == 2
    assert tiny.metrics(run.dir)["valid"]["words"] == 10 * (7 + 4)
    hub.repositories.clear()
    assert tiny.build(data=None, run_dir=run.dir, max_steps=7).fit()["step"] == 7  # from the hub's cache


def test_without_the_hub_only_the_default_falls_back(hub, opening):
    hub.repositories.clear()
    run = tiny.fit(data=None, eval_limit=2)
    assert "uses the built-in sample" in opening()
    assert json.loads((run.dir / "config.json").read_text())["data"]["name"] == "sample"
    with pytest.raises(InputError, match="does not give the data set Salesforce/wikitext"):
        tiny.build(data="wikitext-2")
    hub.repositories.update(REPOSITORIES)
    assert tiny.build(data=None, eval_limit=2, run_dir=run.dir).config.data == "sample"


def test_repositories_and_their_configs(hub):
    assert len(tiny.build("dialogue", data="hf:some/pairs")._setup.datasets["train"].examples) == 3
    raw = tiny.build(data="hf:Salesforce/wikitext:wikitext-2-raw-v1", epochs=0).fit()
    assert raw["test"]["words"] == 20 * (7 + 4)
    with pytest.raises(InputError, match="wikitext-2-raw-v1.*wikitext-2-v1"):
        tiny.build(data="hf:Salesforce/wikitext")


def taken(name="wikitext", **options):
    files = tiny.workload(name, epochs=1, **options).data_source.splits.files
    return {split: [path.name.split("-of-")[0] for path in paths] for split, paths in files.items()}


def test_the_card_names_configs_and_splits(hub):
    assert taken(data="hf:like/stories") == {
        "train": [f"train-0000{at}" for at in range(4)],
        "valid": ["validation-00000"],
    }
    assert taken(data="hf:like/c4:de") == {
        "train": ["c4-de.00000", "c4-de.00001"],
        "valid": ["c4-de-validation.00000"],
    }
    hub.fetched.clear()
    taken(data="hf:like/fineweb:sample-10BT")
    assert sorted(hub.fetched) == ["README.md", "sample/10BT/000.parquet", "sample/10BT/001.parquet"]
    for spec, said in (("like/fineweb:sample", "default.*sample-10BT"), ("like/c4", "en.*de")):
        with pytest.raises(InputError, match=f"{said}.*:CONFIG"):
            taken(data=f"hf:{spec}")


def test_splits_with_other_names_are_asked_for_and_can_be_named(hub):
    with pytest.raises(InputError, match="--train hf:.*:train_sft"):
        taken("dialogue", data="hf:like/ultrachat")
    named = {"data": None, "train": "hf:like/ultrachat::train_sft", "valid": "hf:like/ultrachat::test_sft"}
    assert taken("dialogue", **named) == {"train": ["train_sft-00000"], "valid": ["test_sft-00000"]}
    assert taken(data="hf:like/stories", test="hf:like/c4:de:validation")["test"] == [
        "c4-de-validation.00000"
    ]
    with pytest.raises(InputError, match="has no split nope, only train_sft"):
        taken("dialogue", **named | {"valid": "hf:like/ultrachat::nope"})


def test_a_limit_or_a_budget_takes_only_the_shards_that_it_needs(hub, opening):
    run = tiny.build(data="hf:like/c4:en", max_steps=4, eval_limit=2)
    files = run._workload.data_source.splits.files
    assert (len(files["train"]), len(files["valid"])) == (2, 1) and len(hub.fetched) == 4
    assert run.trainer.epoch_length >= 4 and "The first 2 of the 8 train files" in opening()
    assert len(taken(data="hf:like/c4:en", train_limit=5)["train"]) == 1


def test_a_run_keeps_its_revision(hub, tmp_path):
    run = tiny.fit(data="hf:like/stories", eval_limit=2)
    first = hub.repositories["like/stories@v1"] = REPOSITORIES["like/stories"]
    assert json.loads((run.dir / "config.json").read_text())["data"]["revisions"] == {
        "like/stories": commit(first)
    }
    hub.repositories["like/stories"] = first | shards("data/train-0000{}-of-00004-2d5a.parquet", 4, "changed")
    shutil.rmtree(tmp_path / "hub")
    assert tiny.build(data="hf:like/stories", eval_limit=2, run_dir=run.dir, max_steps=60).fit()["step"] == 60
    assert "once" in tiny.shown("wikitext", data="hf:like/stories@v1", mlm=None)[0]
    assert "changed" in tiny.shown("wikitext", data="hf:like/stories")[0]


def test_a_part_of_a_download_is_never_taken_for_the_whole(hub):
    hub.broken.append("data/train-00002-of-00004-2d5a.parquet")
    for _ in range(2):
        with pytest.raises(InputError, match="does not give"):
            taken(data="hf:like/stories")
        hub.repositories.clear()


def test_a_whole_download_serves_without_the_hub(hub):
    online = taken(data="hf:like/stories")
    hub.status = 401
    assert taken(data="hf:like/stories") == online


def test_a_download_serves_where_datasets_falls_back_on_its_own_tables(hub, monkeypatch):
    online = taken(data="hf:like/stories")
    cached = types.SimpleNamespace(config=types.SimpleNamespace(data_files=None))
    monkeypatch.setattr("datasets.load_dataset_builder", lambda *arguments, **options: cached)
    assert taken(data="hf:like/stories") == online


def test_a_folder_is_not_taken_for_the_data_set_of_its_name(hub):
    Path("like/stories").mkdir(parents=True)
    with pytest.raises(InputError, match="also a folder here"):
        taken(data="hf:like/stories")
