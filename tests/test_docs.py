"""The manual's commands and code run, page by page, on tiny stand-ins for the models and data."""

import contextlib
import dataclasses
import json
import random
import re
import shlex
import shutil
import sys
from pathlib import Path

import pytest
from huggingface_hub import constants
from torch.distributed.run import get_args_parser

import tiny
from ignite_lm import testing
from ignite_lm.config import resolve
from ignite_lm.running.budget import timing
from ignite_lm.running.resume.plan import Plan
from sample_files import table, write

PAGES = [tiny.ROOT / "README.md", *sorted(tiny.ROOT.glob("docs/*.md"))]
MODELS = {
    "distilbert/distilgpt2": "dialogue",
    "HuggingFaceTB/SmolLM2-135M": "dialogue",
    "HuggingFaceTB/SmolLM2-135M-Instruct": "dialogue",
    "ibm-granite/granite-embedding-30m-english": "mlm",
    "ibm-granite/granite-embedding-107m-multilingual": "mlm",
    "distilbert/distilroberta-base": "mlm",
    "distilbert/distilbert-base-multilingual-cased": "mlm",
    "openai-community/gpt2": "dialogue",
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
        shutil.copytree(tiny.ROOT / "handlers", "handlers")
        for name in ("my_corpus", "data/wikitext-2"):
            shutil.copytree(tiny.DATA["text"], name)
        shutil.copy("my_corpus/test.txt", "data/wiki.test.raw")
        for name in ("my_pairs", "data/scitldr", "data/chemner-plus", "data/sgd-dialogue"):
            for file in tiny.DATA["pairs"].iterdir():
                tiny.write_rows(Path(name, file.name), [row | {"title": "A"} for row in tiny.lines(file)])
        rng = random.Random(0)
        Path("reviews.csv").write_text(
            "text,label\n" + "".join(f"{tiny.sentence(rng)},{'ab'[n % 2]}\n" for n in range(40))
        )
        rows = [(tiny.sentence(rng), tiny.sentence(rng)) for _ in range(20)]
        for name in ("questions.csv", "new_questions.csv"):
            write(table(rows, ("question", "answer")), name)
        write(
            table([(*row, row[1].split()[1]) for row in rows], ("question", "context", "answer")),
            "passages.csv",
        )
        write(
            "".join(f"{word}\tB-x\n{n}\tO\n\n" for n, word in enumerate(tiny.WORDS)),
            "my_entities/train.conll",
        )
        shutil.copy("reviews.csv", "new_reviews.csv")
        for name, words in (("requests.jsonl", tiny.WORDS[:9]), ("more_requests.jsonl", tiny.WORDS[9:])):
            tiny.write_rows(name, ({"prompt": w, "response": json.dumps({"city": w})} for w in words))
        write(re.search(r'{"type".*', (tiny.ROOT / "docs/json.md").read_text())[0], "schema.json")
        tiny.write_rows(
            "questions.jsonl", ({"question": q, "choices": [a, q], "label": 0} for q, a in rows[:4])
        )
        tiny.write_rows(
            "data/blimp/test.jsonl", ({"sentence_good": q, "sentence_bad": a} for q, a in rows[:4])
        )
        tiny.write_rows("preferences.jsonl", ({"prompt": q, "chosen": a, "rejected": q} for q, a in rows))
        spans = (
            {"text": f"{word} ran {n}", "label": [[0, len(word), "x"]]} for n, word in enumerate(tiny.WORDS)
        )
        tiny.write_rows("annotations.jsonl", spans)
        for name in ("snips-500", "snips-50", "snips-other"):
            write(
                Path("requests.jsonl").read_text().replace('"prompt": "', f'"prompt": "{name} '),
                f"data/{name}/train.jsonl",
            )
        write(Path("reviews.csv").read_text(), "data/banking77/train.csv")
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


@pytest.mark.parametrize(
    "page", [page for page in PAGES if "```" in page.read_text()], ids=lambda page: page.name
)
def test_commands_and_code_run(page, stand_ins, cli, monkeypatch):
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
    monkeypatch.setattr(
        testing, "check_workload", lambda *_, **__: {}
    )  # test_contract.py runs it on this page's workload
    for language, block in re.findall(r"```(\w*)\n(.*?)```", page.read_text(), re.S):
        if named := re.match(r"# (\w+\.py)\n", block):
            Path(named[1]).write_text(block)
        elif language == "python":
            exec(block, {"__name__": "__main__"})
        for line in block.replace("\\\n", "").splitlines() if language == "sh" else ():
            if (words := arguments(line)) and words[0] != "check":  # which has its own tests, and takes long
                redirected = words[-2:-1] == [">"]
                status, output, errors = cli(*(words[:-2] if redirected else words))
                assert status == 0, f"{line}\n{errors}"
                if redirected:
                    Path(words[-1]).write_text(output)
    sys.modules.pop("answering", None)


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    for target, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)", page.read_text()):
        assert (path := page.parent / (target or page.name)).exists()
        if anchor:
            assert anchor in [
                text.lower().replace(" ", "-") for text in re.findall(r"^#+ (.*)", path.read_text(), re.M)
            ]
