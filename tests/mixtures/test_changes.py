"""Changing a run on purpose, and skipping steps."""

import logging
import time
from collections import Counter
from itertools import chain, islice

import pytest

from batchwell import BatchDataset, SpecError
from tests.support.data import write_jsonl
from tests.support.jobs import LAYOUTS, content, sentences, steps, trained_ids
from tests.support.mixtures import ENDLESS, FINITE, ids_in, origins

WEIGHTS = {"long": 0.5, "short": 0.4, "tiny": 0.1}
STAGE = {"after_tokens": 1000, "weights": {"long": 1, "short": 0, "tiny": 1}, "ramp_tokens": 500}


def go_on(server, state, allow, **spec):
    dataset = BatchDataset(server.address, **spec)
    dataset.load_state_dict(state, allow=allow)
    return dataset


def test_allow_lets_only_the_named_things_differ(server, mixture, files):
    spec = ENDLESS | {"mixture": mixture("weight", WEIGHTS), "batch_size": 4}
    state = next(iter(BatchDataset(server.address, **spec))).info.state
    other_files = spec["mixture"] | {"tiny": {"data": files["tiny"] / "0.jsonl.gz", "weight": 0.1}}
    changes = {
        "weight": {"mixture": mixture("weight", WEIGHTS | {"tiny": 3})},
        "sources": {"mixture": mixture("weight", {"long": 0.5, "short": 0.4})},
        "files": {"mixture": other_files},
        "seed": {"seed": 1},
        "max_length": {"max_length": 32},
        "max_tokens": {"max_tokens": 9000},
        "weight_by": {"weight_by": "tokens"},
        "stages": {"stages": [STAGE | {"after_tokens": 1}]},
        "task": {"task": {"sft": {"chat_template": False}}, "overlong": "split"},
    }
    for name, change in changes.items():
        with pytest.raises(SpecError, match=rf'allow=\["{name}"\]'):
            go_on(server, state, [other for other in changes if other != name], **spec | change)
        assert next(iter(go_on(server, state, [name], **spec | change))).info.step == 1
    with pytest.raises(SpecError, match=r'"wieght".*weight'):
        go_on(server, state, ["wieght"], **spec)


def test_stages_that_were_not_reached_may_differ(server, mixture):
    spec = ENDLESS | {"mixture": mixture("weight", WEIGHTS), "batch_size": 4}
    plain = BatchDataset(server.address, **spec)
    list(islice(plain, 5))
    now = sum(account["tokens"] for account in plain.stats()["sources"].values())
    for stage in (STAGE, STAGE | {"after_tokens": now}):
        planned = list(islice(BatchDataset(server.address, stages=[stage], **spec), 40))
        added = go_on(server, plain.state_dict(), [], stages=[stage], **spec)
        assert list(map(content, islice(added, 35))) == list(map(content, planned[5:]))
    with pytest.raises(SpecError, match=r'stage after \d+ tokens was(.|\n)*allow=\["stages"\]'):
        go_on(server, planned[-1].info.state, [], **spec)


@pytest.mark.parametrize("window", [16384, 1 << 20])
@pytest.mark.parametrize("layout", LAYOUTS)
def test_another_max_length_or_layout_repeats_no_token_and_loses_none(server, files, layout, window, caplog):
    spec = FINITE | {"data": files["long"], "shuffle_window": window, "batch_size": 6}
    given, state, lost = [], None, 0
    for max_length, own_layout, count in (
        (20, layout, 9),
        (48, layout, 2),
        (13, "concat", 5),
        (31, layout, None),
    ):
        dataset = BatchDataset(server.address, **spec | {"max_length": max_length, "layout": own_layout})
        if state:
            with caplog.at_level(logging.WARNING, "batchwell"):
                dataset.load_state_dict(state, allow=["max_length", "layout"])
        given += trained_ids(islice(dataset, count))
        state, lost = dataset.state_dict(), lost + dataset.stats()["cut"].get("tokens", 0)
    # A piece of one token has no label, and is counted as cut.
    assert len(given) == len(set(given)) and 0 <= len(ids_in(files["long"])) - len(given) <= lost < 100
    assert not caplog.messages


def test_megatrons_shifted_rows_go_on_under_another_alignment(server, files):
    spec = FINITE | {"data": files["long"], "layout": "concat", "keys": "megatron", "batch_size": 4}
    before = list(islice(BatchDataset(server.address, align_examples=4, **spec), 7))
    after = go_on(server, before[-1].info.state, ["align_examples"], **spec)
    given = [token for batch in chain(before, after) for token in batch["tokens"].flatten().tolist() if token]
    assert len(given) == len(set(given)) > len(ids_in(files["long"])) - 10


def test_a_larger_max_length_gives_the_other_records_uncut(server, files):
    spec = FINITE | {
        "data": files["long"],
        "shuffle_window": 1 << 20,
        "batch_size": 10,
        "overlong": "truncate",
    }
    before = list(islice(BatchDataset(server.address, **spec | {"max_length": 16}), 10))
    after = list(dataset := go_on(server, before[-1].info.state, ["max_length"], **spec))
    assert len(set(origins(before + after))) == len(origins(before + after)) == 400
    assert min(end - start for batch in after for _, start, end in batch.info.spans) >= 18
    assert dataset.stats()["sources"]["data"]["passes"] == 1
    again = go_on(server, after[3].info.state, [], **spec)
    assert list(map(content, again)) == list(map(content, after[4:]))


def test_masked_texts_go_on_under_another_max_length(server, folder):
    data = write_jsonl(folder / "a.jsonl", [{"text": text} for text in sentences(80)])
    spec = {"data": data, "tokenizer": "google-bert/bert-base-uncased", "task": "mlm", "batch_size": 8}

    def words(batches):
        texts = (batch["input_ids"].where(batch["labels"] < 0, batch["labels"]) for batch in batches)
        return Counter(token for text in texts for token in text.flatten().tolist() if token > 103)

    before = list(islice(BatchDataset(server.address, max_length=12, **spec), 9))
    after = list(go_on(server, before[-1].info.state, ["max_length"], max_length=9, **spec))
    assert words(before + after) == words(BatchDataset(server.address, max_length=64, **spec))


def test_a_source_that_comes_back_goes_on_where_it_was(server, mixture):
    both = ENDLESS | {"mixture": mixture("weight", {"long": 1, "short": 1}), "batch_size": 8}
    batches = list(islice(BatchDataset(server.address, **both), 30))
    alone = go_on(
        server, batches[9].info.state, ["sources"], **both | {"mixture": mixture("weight", {"short": 1})}
    )
    meanwhile = list(islice(alone, 5))
    back = go_on(server, alone.state_dict(), ["sources"], **both)
    after = list(islice(back, 10))
    assert origins(after, "long") == origins(batches[10:20], "long")
    assert origins(meanwhile + after, "short") == origins(batches[10:], "short")
    assert [account["examples"] for account in back.stats()["sources"].values()] == [80, 120]


def test_another_loss_weight_for_a_whole_source_keeps_its_place(server, files):
    spec = FINITE | {"data": files["long"], "batch_size": 4}
    batches = list(islice(BatchDataset(server.address, **spec), 4))
    for batch, wanted, weight in zip(batches, batches[1:], (2, 0.5), strict=False):
        given = next(iter(go_on(server, batch.info.state, ["loss_weight"], loss_weight=weight, **spec)))
        assert origins([given]) == origins([wanted]) and given.info.loss_weights.max() == weight


def test_an_edited_step_or_epoch_is_refused(server, files):
    dataset = BatchDataset(server.address, data=files["long"], batch_size=4, **FINITE)
    state = next(iter(dataset)).info.state
    with pytest.raises(SpecError, match=r'"step" is 9, but .* step 1\. .*seek\(9\)'):
        dataset.load_state_dict(state | {"step": 9})
    with pytest.raises(SpecError, match=r'"epoch" is 2, but .*set_epoch\(2\)'):
        dataset.load_state_dict(state | {"epoch": 2})


SOUGHT = {
    "one source": lambda mix: FINITE | mix("epochs", {"long": 1})["long"] | {"epochs": None},
    "legacy": lambda mix: ENDLESS | {"mixture": mix("weight", WEIGHTS), "order": "legacy"},
    "rows": lambda mix: ENDLESS | {"mixture": mix("weight", WEIGHTS), "max_tokens": 9000},
    "ramp": lambda mix: (
        ENDLESS | {"mixture": mix("weight", WEIGHTS), "stages": [STAGE], "weight_by": "tokens"}
    ),
    "epochs": lambda mix: FINITE | {"mixture": mix("epochs", {"long": 0.7, "short": 0.1, "tiny": 3})},
}


@pytest.mark.parametrize("layout", ["bucket", "concat"])
@pytest.mark.parametrize("name", SOUGHT)
def test_a_seek_gives_the_bytes_that_iterating_gives(server, mixture, name, layout):
    spec = {key: value for key, value in SOUGHT[name](mixture).items() if value is not None}
    spec |= {"layout": layout, "batch_size": 3, "rank": 1, "world_size": 2}
    dataset = BatchDataset(server.address, **spec)
    dataset.set_epoch(1)
    batches = list(islice(dataset, 120))
    for step in (17, 3, 0, 1, 20, len(batches) - 2, len(batches)):
        dataset.seek(step)
        if step and name != "legacy":
            assert dataset.stats()["sources"] == batches[step - 1].info._place().ledger.report()
            assert dataset.state_dict() == batches[step - 1].info.state
        wanted = batches[step : step + 2]
        assert list(map(content, islice(dataset, len(wanted)))) == list(map(content, wanted))
    if len(batches) < 120:
        assert not list(dataset)
        with pytest.raises(SpecError, match=f"only {len(batches)} steps"):
            dataset.seek(len(batches) + 1)


def test_a_seek_after_a_resume_counts_from_the_loaded_state(server, mixture):
    spec = ENDLESS | {"mixture": mixture("weight", WEIGHTS)}
    [*_, (batch, _)] = islice(steps(server.address, 2, batch_size=5, **spec), 10)
    dataset = go_on(server, batch.info.state, [], batch_size=3, **spec)
    batches = list(islice(dataset, 20))
    dataset.seek(15)
    assert list(map(content, islice(dataset, 5))) == list(map(content, batches[5:10]))


def test_a_seek_before_the_ranks_are_known_is_refused(server, files, monkeypatch):
    dataset = BatchDataset(server.address, data=files["long"], batch_size=4, **FINITE)
    dataset.seek(3)
    monkeypatch.setenv("RANK", "1")
    monkeypatch.setenv("WORLD_SIZE", "2")
    with pytest.raises(SpecError, match="world_size=1, and there are 2 ranks"):
        iter(dataset)


def test_a_seek_over_steps_that_were_served_needs_no_token(server, files):
    spec = FINITE | {"data": files["short"], "batch_size": 10, "seed": 77}
    batches = list(BatchDataset(server.address, **spec))
    dataset, chunks = BatchDataset(server.address, **spec), {"layer": "chunks", "result": "hit"}
    before = -1
    while before != (before := server.metric("batchwell_cache_requests_total", **chunks)):
        time.sleep(0.5)  # The next epoch's first window is built ahead.
    dataset.seek(len(batches) - 1)
    assert server.metric("batchwell_cache_requests_total", **chunks) == before > 0
    assert list(map(content, chain(dataset))) == [content(batches[-1])]
