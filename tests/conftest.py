import functools
import gc
import os

import pytest
import torch

import tiny
from ignite_lm.running.reporting import report
from ignite_lm.tools.export.llama_cpp import runtime


@functools.cache
def hub_answers():
    from huggingface_hub import hf_hub_download

    try:
        hf_hub_download("distilbert/distilgpt2", "config.json", etag_timeout=5)
    except Exception:
        return False
    return True


def pytest_runtest_setup(item):
    if item.get_closest_marker("cuda") and not torch.cuda.is_available():
        pytest.skip("needs a GPU")
    if item.get_closest_marker("llama_cpp") and not runtime.is_installed():
        pytest.skip("needs llama.cpp's programs on PATH")
    if item.get_closest_marker("hub") and not hub_answers():
        pytest.skip("needs the Hugging Face hub")


@pytest.fixture(scope="session", autouse=True)
def environment(tmp_path_factory):
    os.environ["IGNITE_LM_CACHE"] = str(tmp_path_factory.mktemp("cache"))
    tiny.write_data(tmp_path_factory.mktemp("data"))
    torch.set_num_threads(1)  # more only get in each other's way on models this small
    os.fsync = lambda descriptor: None  # only a power cut would show it, and it takes 6% of the time
    gc.freeze()  # or each collection would search all that has been imported


@pytest.fixture(autouse=True)
def own_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.fixture(autouse=True)
def no_charts(monkeypatch):
    """They would take longer than the training. test_report.py overrides this fixture."""
    monkeypatch.setattr(report, "_chart", lambda runs, name: "")
    monkeypatch.setattr(report, "_against", lambda entries, name: ("", []))


@pytest.fixture
def opening(monkeypatch):
    """Gives the opening lines of the start-ups since it was last called."""
    from ignite_lm.running import build

    lines, start_up = [], build.start_up

    def recorded(*arguments):
        setup = start_up(*arguments)
        lines.extend(f"{label}: {text}" for label, text in setup.describe().items())
        return setup

    def taken():
        text, lines[:] = "\n".join(lines), []
        return text

    monkeypatch.setattr(build, "start_up", recorded)
    return taken


@pytest.fixture
def cli(capsys):
    """Runs a command line in this process, and gives its status, output and errors."""
    from ignite_lm.cli.main import invoke

    def run(*arguments):
        capsys.readouterr()
        try:
            invoke([str(argument) for argument in arguments])
            status = 0
        except SystemExit as stop:
            status = stop.code
        return (status, *capsys.readouterr())

    return run
