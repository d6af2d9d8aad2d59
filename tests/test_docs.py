"""The manual's commands and code run, page by page, on tiny stand-ins for the models and data."""

import contextlib
import dataclasses
import re
import shlex
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
from huggingface_hub import constants
from torch.distributed.run import get_args_parser

import tiny
from ignite_lm.cli import listing, main
from ignite_lm.config import resolve
from ignite_lm.config.recipes import BUILT_IN
from ignite_lm.running.budget import timing
from ignite_lm.running.resume.plan import Plan

PAGES = [tiny.ROOT / "README.md", tiny.ROOT / "CHANGELOG.md", *sorted(tiny.ROOT.glob("docs/*.md"))]
MODELS = {
    "distilbert/distilgpt2": "dialogue",
    "HuggingFaceTB/SmolLM2-135M": "dialogue",
    "HuggingFaceTB/SmolLM2-135M-Instruct": "dialogue",
    "ibm-granite/granite-embedding-30m-english": "mlm",
    "ibm-granite/granite-embedding-107m-multilingual": "mlm",
    "distilbert/distilroberta-base": "mlm",
    "distilbert/distilbert-base-multilingual-cased": "mlm",
    "google-t5/t5-small": "seq2seq",
    "distilbert/distilbert-base-uncased": "mlm",
    "sentence-transformers/all-MiniLM-L6-v2": "embed",
    "cross-encoder/ms-marco-MiniLM-L6-v2": "rerank",
}


@pytest.fixture(scope="module")
def stand_ins(tmp_path_factory):
    """A local folder with a hub model's name is taken before the hub is asked."""
    with contextlib.chdir(tmp_path_factory.mktemp("docs")):
        for name, workload in MODELS.items():
            run = tiny.build(workload, max_length=1024, embed_dim=128 if workload == "embed" else 16)
            run.objective.export(Path(name), run.tokenizer)
        shutil.rmtree("runs")
        shutil.copytree(tiny.ROOT / "examples", "examples")
        Path("data/snips").mkdir(parents=True)  # which benchmarks/data.py downloads
        shutil.copy("examples/requests.jsonl", "data/snips")
        return Path.cwd()


def arguments(line):
    """Ours, in a line of shell."""
    words = shlex.split(line, comments=True)
    for start in (["ignite-lm"], ["-m", "ignite_lm.run"]):
        for at in range(len(words)):
            if words[at : at + len(start)] == start:
                if "torchrun" in words:
                    get_args_parser().parse_args(words[words.index("torchrun") + 1 :])
                return words[at + len(start) :]
    return None


def shape(line):
    """A table's row is its label and its scores' names. In any other line, words and numbers may differ."""
    label, *rest = re.split("  +", line.strip(), maxsplit=1)
    if rest:
        return {label, *(f"{label} {name}" for name in re.findall(r"(\w+) \d+\.\d+", rest[0]))}
    return {re.sub(r"[^\W\d]+", "a", re.sub(r"\d+", "0", line))}


@pytest.fixture
def run_line(stand_ins, cli, monkeypatch):
    """It gives what a line of shell prints. Runs are cut short."""
    shutil.copytree(stand_ins, ".", dirs_exist_ok=True)
    monkeypatch.syspath_prepend(Path.cwd())
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    plan, resolved = Plan.of, resolve.resolve

    def short(*arguments):
        full = plan(*arguments)
        return Plan(full.updates_per_epoch, min(full.updates, 2))

    def small(*arguments):
        return dataclasses.replace(resolved(*arguments), eval_limit=2, train_limit=4, precision="fp32")

    monkeypatch.setattr(Plan, "of", short)
    monkeypatch.setattr(timing, "seconds_per_update", lambda *_: 100.0)  # so that an hour buys a tiny model
    monkeypatch.setattr(resolve, "resolve", small)

    def run(line):
        if line.startswith("python examples/"):
            return subprocess.check_output([sys.executable, *shlex.split(line)[1:]], text=True)
        if not (words := arguments(line)) or words[0] == "check":  # which has its own tests, and takes long
            return ""
        redirected = words[-2:-1] == [">"]
        status, output, errors = cli(*(words[:-2] if redirected else words))
        assert status == 0, f"{line}\n{errors}"
        if redirected:
            Path(words[-1]).write_text(output)
        return output

    return run


@pytest.mark.parametrize(
    "page", [page for page in PAGES if "```" in page.read_text()], ids=lambda page: page.name
)
def test_commands_and_code_run_and_print_what_is_shown(page, run_line):
    printed = ""
    for language, block in re.findall(r"```(\w*)\n(.*?)```", page.read_text(), re.S):
        if language == "python":
            exec(block, {"__name__": "__main__"})
        elif language == "sh":
            printed = "".join(map(run_line, block.splitlines()))
        elif language == "text":
            shown, found = (set().union(*map(shape, text.splitlines())) for text in (block, printed))
            assert shown <= found, printed


def test_help_lists_every_command_whole_and_ends_each_with_an_example_that_runs(run_line, cli):
    assert list(listing.EXAMPLES.keys() ^ {*BUILT_IN, *main.cli.commands}) == []
    assert "..." not in cli("--help")[1].split("\n", 1)[1]
    for name, example in listing.EXAMPLES.items():
        assert cli(name, "--help")[1].strip().endswith(example)
        run_line(example)
    assert "--adam-eps" not in cli("tag", "--help")[1] and "--adam-eps" in cli("tag", "--help-all")[1]


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    for target, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)", page.read_text()):
        assert (path := page.parent / (target or page.name)).exists()
        if anchor:
            assert anchor in [
                re.sub(r"[^\w -]", "", text.lower()).replace(" ", "-")
                for text in re.findall(r"^#+ (.*)", path.read_text(), re.M)
            ]
