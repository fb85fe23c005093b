"""`batchwell stats` and `preview --step` on a recipe."""

import json
import re
from itertools import chain, islice

import pytest

from batchwell import BatchDataset
from batchwell_server.cli.stats import report
from tests.support.cli import output, run
from tests.support.jobs import steps
from tests.support.mixtures import ENDLESS, FINITE, ids_in, origins, tokens_by_source

STAGE = {"after_tokens": 20_000, "weights": {"long": 1, "short": 1, "tiny": 1}, "ramp_tokens": 9000}


@pytest.fixture
def saved(tmp_path):
    def save(spec):
        (path := tmp_path / "spec.yaml").write_text(json.dumps(spec, default=str))
        return path

    return save


@pytest.mark.parametrize("weight_by", ["rows", "tokens"])
def test_stats_foretell_the_passes_of_a_budget(server, mixture, files, saved, weight_by):
    spec = ENDLESS | {"mixture": mixture("weight", {"long": 3, "short": 1, "tiny": 0}), "batch_size": 32}
    spec |= {"weight_by": weight_by, "stages": [STAGE], "max_tokens": 50_000}
    told = json.loads(output("stats", saved(spec), "--json", server=server.address))
    given = tokens_by_source(batches := list(BatchDataset(server.address, **spec)))
    for name, source in told["sources"].items():
        assert source["tokens"] == (size := len(ids_in(files[name]))) and not source["estimated"]
        assert source["passes"] == pytest.approx(given[name] / size, rel=0.05)
    assert told["planned_steps"] == pytest.approx(len(batches), rel=0.05)
    assert re.search(r'passes over "tiny"', " ".join(told["advice"]))


def test_stats_estimate_a_large_source_from_a_sample_and_say_so(server, mixture, files, saved, monkeypatch):
    monkeypatch.setattr(report, "_SAMPLE_TOKENS", 2000)
    spec = saved(FINITE | {"mixture": mixture("epochs", {"long": 2, "tiny": 1}), "order": "global"})
    told = json.loads(output("stats", spec, "--json", server=server.address))
    assert told["is_sample"] and told["read"] < 200
    assert [source["estimated"] for source in told["sources"].values()] == [True, False]
    assert told["sources"]["long"]["tokens"] == pytest.approx(len(ids_in(files["long"])), rel=0.25)
    assert re.search(
        r"~ is estimated from a sample(.|\n)*long +~[\d,]+", output("stats", spec, server=server.address)
    )
    exact = json.loads(output("stats", spec, "--json", "--exact", server=server.address))
    assert exact["sources"]["long"]["tokens"] == len(ids_in(files["long"])) and not exact["is_sample"]
    assert exact["steps"] == exact["planned_steps"] == -(-820 // 8)


def test_preview_shows_what_a_later_step_held_on_each_rank(server, mixture, saved):
    spec = ENDLESS | {
        "mixture": mixture("weight", {"long": 1, "tiny": 1}),
        "batch_size": 2,
        "max_tokens": 9000,
    }
    flags = {"server": server.address, "world_size": 3}
    job = list(islice(steps(server.address, 3, **spec), 43))

    def shown(**more):
        text = output("preview", saved(spec), step=41, **flags, **more)
        return re.findall(r"step (\d+), rank (\d)", text), re.findall(r"╭ .*?(\d\.jsonl\.gz) @(\d+)", text)

    def held(batches):
        return [(origin.file.rpartition("/")[2], str(origin.record)) for origin in origins(batches)]

    assert shown(batches=2) == (
        [(step, rank) for step in ("41", "42") for rank in "012"],
        held(chain(*job[41:])),
    )
    assert shown(rank=1) == ([("41", "1")], held([job[41][1]]))
    assert "so it has no step 900" in run("preview", saved(spec), step=900, **flags).err
