"""Hub data sets, from a stand-in on 127.0.0.1 with the real hub's layout."""

import hashlib
import json
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import unquote, urlparse

import pytest
from huggingface_hub import constants

import tiny
from ignite_lm import InputError
from sample_files import OBJECTS, parquet

COMMIT = "a" * 40
LINES = [{"text": text} for text in ["", " = Title = \n", "", " red fox runs . \n"]]
REPOSITORIES = {
    "Salesforce/wikitext": {
        f"{config}/{split}-0000{shard}-of-0000{shards}.parquet": parquet(LINES * size)
        for config, size in (("wikitext-2-v1", 10), ("wikitext-2-raw-v1", 20))
        for split, shards in (("train", 2), ("validation", 1), ("test", 1))
        for shard in range(shards)
    },
    "some/pairs": {
        f"data/{split}-00000-of-00001.parquet": parquet(OBJECTS) for split in ("train", "validation")
    },
}


class Hub(BaseHTTPRequestHandler):
    def answer(self):
        parts = unquote(urlparse(self.path).path).removeprefix("/api").split("/")[2:]
        files = self.server.repositories.get("/".join(parts[:2]))
        if files is None:
            return None
        if parts[2:3] == ["resolve"]:
            return files.get("/".join(parts[4:]))
        if parts[2:3] == ["tree"]:
            tree = [
                {"type": "file", "path": name, "size": len(data), "oid": hashlib.sha1(data).hexdigest()}
                for name, data in files.items()
            ]
            return json.dumps(tree).encode()
        siblings = [{"rfilename": name} for name in ["README.md", *files]]
        return json.dumps({"id": "/".join(parts[:2]), "sha": COMMIT, "siblings": siblings}).encode()

    def do_HEAD(self):
        body = self.answer()
        self.send_response(404 if body is None else 200)
        self.send_header("Content-Length", len(body or b""))
        self.send_header("ETag", f'"{hashlib.sha1(body or b"").hexdigest()}"')
        self.send_header("X-Repo-Commit", COMMIT)
        self.end_headers()
        return body or b""

    def do_GET(self):
        self.wfile.write(self.do_HEAD())

    def log_message(self, *arguments):
        pass


@pytest.fixture
def hub(monkeypatch, tmp_path):
    with ThreadingHTTPServer(("127.0.0.1", 0), Hub) as server:
        server.repositories = dict(REPOSITORIES)
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        address = f"http://127.0.0.1:{server.server_port}"
        template = constants.HUGGINGFACE_CO_URL_TEMPLATE.replace(constants.ENDPOINT, address)
        monkeypatch.setattr(constants, "HUGGINGFACE_CO_URL_TEMPLATE", template)
        monkeypatch.setattr(constants, "ENDPOINT", address)
        monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path / "hub"))
        monkeypatch.setattr(constants, "HF_HUB_OFFLINE", False)
        monkeypatch.setenv("no_proxy", "127.0.0.1")
        yield server
        server.shutdown()


def test_wikitext_is_the_default_and_its_blank_rows_are_lines(hub):
    run = tiny.fit(data=None)
    assert run.config.data == "wikitext-2" and len(run._workload.splits.files["train"]) == 2
    assert tiny.metrics(run.dir)["valid"]["words"] == 10 * (7 + 4)
    hub.repositories.clear()
    assert tiny.build(data=None, run_dir=run.dir, max_steps=7).fit()["step"] == 7  # from the hub's cache


def test_without_the_hub_only_the_default_falls_back(hub, capsys):
    hub.repositories.clear()
    run = tiny.fit(data=None, eval_limit=2)
    assert "uses the built-in sample" in capsys.readouterr().err
    assert json.loads((run.dir / "config.json").read_text())["data"]["name"] == "sample"
    with pytest.raises(InputError, match="does not give the data set Salesforce/wikitext"):
        tiny.build(data="wikitext-2")
    hub.repositories.update(REPOSITORIES)
    assert tiny.build(data=None, eval_limit=2, run_dir=run.dir).config.data == "sample"


def test_repositories_and_their_configs(hub):
    assert len(tiny.build("dialogue", data="hf:some/pairs")._setup.datasets["train"].examples) == 3
    raw = tiny.build(data="hf:Salesforce/wikitext:wikitext-2-raw-v1", epochs=0).fit()
    assert raw["test"]["words"] == 20 * (7 + 4)
    with pytest.raises(InputError, match="wikitext-2-raw-v1, wikitext-2-v1"):
        tiny.build(data="hf:Salesforce/wikitext")
