import json
from pathlib import Path

import pytest

import tiny
from ignite_lm import workloads
from ignite_lm.config.resolve import gather, resolve, values_of
from ignite_lm.config.schema import SCHEMAS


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


def test_a_runs_config_repeats_it(cli):
    first = tiny.fit("electra").dir
    assert cli("electra", "--config", first / "config.json", "--run-dir", "again")[0] == 0
    tiny.assert_same_run(first, "again")


@pytest.mark.parametrize("name", SCHEMAS)
def test_printed_presets_read_back(name, cli):
    workload_class = workloads.find(name)
    for preset in workload_class.presets:
        assert preset in cli("presets")[1]
        Path("preset.toml").write_text(cli("presets", name, preset)[1])
        direct, read = (
            values_of(
                resolve(
                    workload_class.schema, gather(workload_class.schema, options), workload_class.defaults
                )
            )
            for options in ({"preset": preset}, {"config": "preset.toml"})
        )
        assert direct == read
