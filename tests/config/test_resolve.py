import json
import re
from pathlib import Path

import pytest

import tiny
from chats import base_model
from ignite_lm import InputError
from ignite_lm.cli import main, reference
from ignite_lm.config.given import gather
from ignite_lm.config.option import values_of
from ignite_lm.config.recipes import BUILT_IN
from ignite_lm.config.resolve import resolve


def test_options_beat_the_file_and_the_file_the_preset(cli):
    Path("my.toml").write_text("lr = 0.5\nseed = 4\nepochs = 2\nweight-decay = 0.25\n")
    status, output, _ = cli(*tiny.flags("wikitext", config="my.toml"), "--dry_run", "--json")
    found = json.loads(output)["settings"]
    assert [found[name] for name in ("lr", "seed", "weight_decay", "epochs", "schedule")] == [
        0.003,
        4,
        0.25,
        None,
        "wsd",
    ]


@pytest.mark.parametrize(("preset", "notices"), [("speedrun", 1), ("quick", 0), (None, 0)])
def test_a_preset_that_the_file_overrides_is_refused(preset, notices, cli):
    Path("my.toml").write_text(cli("presets", "wikitext", "quick")[1])
    status, _, errors = cli(*tiny.flags("wikitext", config="my.toml", preset=preset), "--dry-run")
    assert status == 2 * notices and errors.count("my.toml was made for --preset quick") == notices


def test_a_runs_config_repeats_it(cli):
    first = tiny.fit("electra").dir
    assert cli("electra", "--config", first / "config.json", "--run-dir", "again")[0] == 0
    tiny.assert_same_run(first, "again")


@pytest.mark.parametrize("name", BUILT_IN)
def test_printed_presets_read_back(name, cli):
    recipe = BUILT_IN[name]
    for preset in recipe.presets:
        assert preset in cli("presets")[1]
        Path("preset.toml").write_text(cli("presets", name, preset)[1])
        direct, read = (
            values_of(resolve(recipe, gather(recipe.schema, options)))
            for options in ({"preset": preset}, {"config": "preset.toml"})
        )
        assert direct == read


def test_the_manuals_reference_is_that_of_the_schemas():
    assert (tiny.ROOT / "docs/options.md").read_text() == reference.page(), reference.__doc__
    names = {name for recipe in BUILT_IN.values() for name in values_of(recipe.schema())}
    training, others = reference.page().split("## generate")
    listed = {name.replace("-", "_") for name in re.findall(r"^- `--([\w-]+)", training, re.M)}
    assert listed == names | {"config", "dry_run", "json", "prepare_only"}
    for command, section in zip(main.cli.commands.values(), others.split("\n## "), strict=True):
        assert all(f"`{own.opts[0]}`" in section for own in command.params if own.opts[0].startswith("-"))


def test_help_has_the_groups_that_a_workload_honours_with_their_defaults(cli):
    electra, tag, own = (
        cli(name, "-h")[1] for name in ("electra", "tag", tiny.ROOT / "tests/stored/classify.py")
    )
    assert re.search(r"--mlm-probability X [^[]*\[0.2\]", electra)
    assert re.search(r"--epochs N [^[]*\[by\s+the\s+data\]", tag) and re.search(r"--seed N [^[]*\[0\]", tag)
    assert "LoRA and freezing:" in tag and "LoRA" not in electra and "Decoding:" not in tag
    assert "--smoothing" in own and "--model " in own and "--dropout" not in own and "--arch" not in own


@pytest.mark.parametrize(
    ("name", "changes", "said"),
    [
        ("wikitext", {"mlm_probability": 0.4}, "--mlm-probability has no effect without --mlm"),
        ("wikitext", {"local_window": 4}, "--local-window has no effect without --arch modernbert"),
        ("dialogue", {"local_window": 4, "arch": None}, "--local-window has no effect"),
        ("wikitext", {"min_steps": 9}, "--min-steps has no effect without --epochs"),
        ("wikitext", {"valid_size": 3}, "--valid-size has no effect where the data has a valid split"),
        ("seq2seq", {"decay_share": 0.3}, "--decay-share has no effect without --schedule wsd"),
        ("mlm", {"mlm_probability": 0.4}, None),
        ("classify", {"local_window": 4, "arch": None}, None),
        ("wikitext", {"mlm_probability": 0.15}, None),
    ],
)
def test_an_option_with_no_effect_is_named(name, changes, said, capsys):
    tiny.build(name, **changes)
    errors = capsys.readouterr().err
    assert said in errors if said else "no effect" not in errors


def test_so_is_one_that_evaluation_a_users_workload_or_a_classifier_does_not_use(cli):
    model = base_model("mlm")
    status, _, errors = cli(*tiny.flags("mlm", model=model, eval_only=True, teacher="nope"))
    assert status == 0 and re.search("--teacher.* no effect in a run that only evaluates", errors)
    rows = tiny.write_rows("rows.jsonl", [{"text": word, "label": word[0] < "m"} for word in tiny.WORDS])
    own = [tiny.ROOT / "tests/stored/classify.py", "--data", rows, "--model", model, "--dry-run"]
    status, _, errors = cli(*own, "--random-init", "--dropout", 0.3)
    assert status == 0 and re.search(
        "--(random-init|dropout), --(random-init|dropout) have no effect", errors
    )
    status, output, errors = cli("generate", tiny.fit("classify").dir, "red", "--num-return-sequences", 2)
    assert status == 0 and len(output.splitlines()) == 1 and "--num-return-sequences has no effect" in errors


@pytest.mark.parametrize("name", ["seq2seq", "classify"])
def test_a_value_that_is_the_default_changes_nothing(name):
    recipe = BUILT_IN[name]
    given = {"local_init": False, "embedding_scale": 1.0, "random_init": False}
    assert values_of(resolve(recipe, given)) == values_of(resolve(recipe, {}))
    assert resolve(recipe, {"embedding_scale": 2.0}).model is None


@pytest.mark.parametrize(
    ("theirs", "said"),
    [
        ("--learning-rate", "Here that is --lr."),
        ("--num_train_epochs", "Here that is --epochs."),
        ("--per_device_train_batch_size", "Here that is --micro-batch-size."),
        ("--epoch", "Did you mean --epochs?"),
        ("--lora-rank", "ELECTRA trains two whole models"),
    ],
)
def test_another_tools_name_for_an_option_leads_to_ours(theirs, said, cli):
    status, _, errors = cli("electra", theirs, 1)
    assert status == 2 and said in errors
    with pytest.raises(InputError, match=re.escape(said)):
        tiny.build("electra", **{theirs[2:].replace("-", "_"): 1})


def test_what_was_asked_stays_apart_from_what_was_decided(cli):
    flags = tiny.flags("classify", model=base_model("mlm", max_length=24))
    found = json.loads(cli(*flags, "--dry-run", "--json")[1])
    assert found["decided"] == {
        "label_names": sorted(found["splits"]["train"]["labels"]),
        "max_length": 24,
        "problem": "single",
        "best_metric": "loss",
        "freeze_embeddings": True,
    }
