"""Once, Pure and resume, for every task in every layout."""

import json
from collections import Counter

import pytest

from batchwell import BatchDataset, SpecError
from batchwell_server import layouts, tasks
from tests.support.cli import output
from tests.support.data import BERT, GPT2, SMOL, T5, read_jsonl, write_jsonl
from tests.support.glm import save_glm_tokenizer
from tests.support.jobs import LAYOUTS, PADDED, WHOLE, content, ranks, sentences

# The tokenizer, the roles that it reads, the layouts that it accepts, and whether its model shifts labels.
TASKS = {
    "causal": (GPT2, ("text",), LAYOUTS, True),
    "sft": (SMOL, ("prompt", "response"), LAYOUTS, True),
    "glm": ("glm", ("prompt", "response"), WHOLE, True),
    "glm_infill": ("glm", ("text",), WHOLE, False),
    "prefix_lm": (GPT2, ("prompt", "response"), WHOLE, True),
    "mlm": (BERT, ("text",), WHOLE, False),
    "seq2seq": (T5, ("prompt", "response"), PADDED, False),
    "span_corruption": (T5, ("text",), PADDED, False),
    "preference": (SMOL, ("prompt", "chosen", "rejected"), PADDED, True),
    "kto": (SMOL, ("prompt", "response", "label"), PADDED, True),
    "classification": (BERT, ("text", "label"), PADDED, False),
    "token_classification": (BERT, ("words", "tags"), WHOLE, False),
    "embedding": (BERT, ("anchor", "positive"), ("pad",), False),
}
ACCEPTED = [(task, layout) for task, (_, _, accepted, _) in TASKS.items() for layout in accepted]
REFUSED = [(task, layout) for task in TASKS for layout in LAYOUTS if (task, layout) not in ACCEPTED]
WINDOW = 1024


@pytest.fixture(scope="module")
def spec_of(server):
    root = server.data_root / "every-task"
    save_glm_tokenizer(root / "glm")

    def spec_of(task, layout, count=None):
        tokenizer, roles, *_ = TASKS[task]
        count = count or 90 // len(roles)
        path = root / f"{task}-{count}.jsonl"
        if not path.exists():
            columns = [sentences(count, seed, longest=20) for seed in range(len(roles))]
            if roles[-1] == "label":
                columns[-1] = [f"{at % 2 > 0}{' ' * 60}" for at in range(count)]
            if roles[-1] == "tags":
                columns[-1] = [text.upper() for text in columns[0]]
            write_jsonl(path, [dict(zip(roles, row, strict=True)) for row in zip(*columns, strict=True)])
        return {
            "data": str(path),
            "tokenizer": str(root / "glm") if tokenizer == "glm" else tokenizer,
            "task": task,
            "layout": layout,
            "max_length": 320 if tokenizer == "glm" else 64 if "tags" in roles else 96,
            "batch_size": 4 if layout in PADDED else 2,
            "shuffle_window": WINDOW,
        }

    return spec_of


def test_this_suite_covers_every_task_and_layout():
    assert set(TASKS) == set(tasks.TASKS)
    assert set(LAYOUTS) == set(layouts.LAYOUTS)


def scored(batch):
    """`[B,L]`, or `[B,1]` where a row has one label. An embedding's is its positive."""
    if "labels" in batch:
        return (batch["labels"] != -100).reshape(len(batch["labels"]), -1)
    return batch.get("completion_mask", ~batch.info.filler[:, None])


def assert_once(address, spec, world_size):
    datasets = ranks(address, world_size, **spec)
    steps = list(zip(*datasets, strict=True))
    records = read_jsonl(spec["data"])
    arrivals = Counter(origin.record for step in steps for batch in step for origin in batch.info.origins)
    assert set(arrivals) == set(records)
    # `concat` cuts an example in two at the end of a row. test_once.py follows its tokens.
    assert max(arrivals.values()) <= (1 if spec["layout"] in WHOLE else 2)
    for step in steps:
        rows = {len(next(iter(batch.values()))) for batch in step}
        assert max(rows) - min(rows) <= tasks.TASKS[spec["task"]].avoids_filler
        assert len({json.dumps(batch.info.state) for batch in step}) == 1
    assert datasets[-1].stats()["read"] == datasets[-1].stats()["delivered"] == len(records)
    assert datasets[0].count() == len(steps)


@pytest.mark.parametrize(("task", "layout"), ACCEPTED)
def test_each_example_of_many_windows_arrives_once(server, spec_of, task, layout):
    spec = spec_of(task, layout)
    assert max(read_jsonl(spec["data"])) > 5 * WINDOW
    for world_size in (1, 2, 3, 8):
        assert_once(server.address, spec, world_size)


@pytest.mark.parametrize(("task", "layout"), ACCEPTED)
def test_fewer_examples_than_ranks_arrive_once_and_filler_has_no_loss(server, spec_of, task, layout):
    spec = spec_of(task, layout, count=2)
    assert_once(server.address, spec, world_size=3)
    [batch] = BatchDataset(server.address, rank=7, world_size=8, **spec)
    assert batch.info.filler.tolist() == [True]
    assert batch.info.origins == []
    assert not scored(batch).any()


@pytest.mark.parametrize(("task", "layout"), ACCEPTED)
def test_loss_tokens_are_the_labels_that_a_model_scores_on_all_ranks(server, spec_of, task, layout):
    *_, shifted = TASKS[task]
    for step in zip(*ranks(server.address, 3, **spec_of(task, layout)), strict=True):
        assert step[0].info.loss_tokens == sum(int(scored(batch)[:, shifted:].sum()) for batch in step) > 0


@pytest.mark.parametrize(("task", "layout"), ACCEPTED)
def test_any_replica_resumes_from_any_step_with_the_same_bytes(server, forgetful, spec_of, task, layout):
    spec = spec_of(task, layout) | {"rank": 1, "world_size": 2}
    unbroken = BatchDataset(server.address, **spec)
    unbroken.set_epoch(1)
    states, expected = [unbroken.state_dict()], []
    for batch in unbroken:
        states.append(json.loads(json.dumps(unbroken.state_dict())))
        expected.append(content(batch))
    assert len(expected) > 3

    for step, state in enumerate(states):
        forgetful.redis.client.flushall()
        for replica in (server, forgetful):
            resumed = BatchDataset(replica.address, **spec)
            resumed.load_state_dict(state)
            assert [content(batch) for batch in resumed] == expected[step:]


@pytest.mark.parametrize(("task", "layout"), REFUSED)
def test_other_layouts_are_refused_with_the_reason(server, spec_of, task, layout):
    with pytest.raises(SpecError, match=rf"{task} can't use layout=\"{layout}\": \w.{{10,}}Choose from: pad"):
        next(iter(BatchDataset(server.address, **spec_of(task, layout))))


@pytest.mark.parametrize("task", TASKS)
def test_stats_counts_the_records_and_steps_of_every_task(server, spec_of, task):
    spec = spec_of(task, "pad")
    report = json.loads(output("stats", "--json", server=server.address, **spec))
    assert report["delivered"] == len(read_jsonl(spec["data"]))
    assert report["steps"] == len(list(BatchDataset(server.address, **spec)))
