import copy
import pickle

import pytest
import torch

from batchwell import Batch
from batchwell._deliver.delivery import Arrival, Delivery
from batchwell._expand.origins import Contents
from batchwell._state import State
from batchwell.v1.run_pb2 import File, Origins, Run, Step
from tests.support.scripted import integers, numbered_packet

RUN = Run(
    steps=[
        Step(epoch=2, number=6, tokens=30, loss_tokens=20, position=b"a", rows=2),
        Step(epoch=2, number=7, tokens=9, loss_tokens=4, position=b"b", rows=3, filler_rows=2),
    ],
    tensors=numbered_packet([6, 7]).run.tensors,
    references=["one", "two", "three", "", ""],
    origins=Origins(
        files=[File(source="web", name="a.jsonl"), File(source="books", name="b.txt")],
        row_examples=integers([2, 1, 1, 0, 0], 1),
        file_indices=integers([0, 1, 0, 1], 1),
        records=integers([10, 70_000, 30, 40], 3),
        lengths=integers([5, 6, 7, 8], 2),
    ),
)


def batches_of(packet):
    packet = Run.FromString(packet.SerializeToString())
    return list(
        next(Delivery(Arrival(0, None, False)).prepare(packet, State(fingerprint={"seed": "0"}))).batches
    )


@pytest.mark.parametrize(
    "carry",
    [
        lambda batch: batch,
        Batch.copy,
        copy.copy,
        copy.deepcopy,
        lambda batch: batch.to("cpu", non_blocking=True),
        lambda batch: pickle.loads(pickle.dumps(batch)),
    ],
)
def test_info_describes_its_batch_wherever_that_goes(carry):
    batch = carry(batches_of(RUN)[1])
    info = batch.info
    assert type(batch) is Batch and list(batch) == ["input_ids"] and batch["input_ids"].item() == 7
    assert repr(info) == "Info(epoch=2, step=7, tokens=9, loss_tokens=4)"
    assert info.filler.tolist() == [False, True, True]
    assert info.origins == [("books", "b.txt", 40)]
    assert info.references == ["three", "", ""]
    assert info.state == {
        "version": 1,
        "epoch": 2,
        "step": 8,
        "position": "Yg==",
        "fingerprint": '{"seed":"0"}',
    }


def test_the_prefetch_thread_is_done_with_a_packet_once_the_trainer_has_it():
    packet = Run(last=True, counters={"too_long": 3})
    packet.MergeFrom(RUN)
    portions = Delivery(Arrival(8, None, False, batch_seconds=0)).prepare(packet, State())
    assert len(list(next(portions).batches)) == 2
    packet.Clear()
    assert [portion.counters for portion in portions] == [{"too_long": 3}]


@pytest.mark.parametrize(
    ("accumulation", "step_seconds", "hurried"), [(1, 0.02, False), (16, 0.5, False), (1, 0.0001, True)]
)
def test_only_a_trainer_that_never_pauses_is_hurried(accumulation, step_seconds, hurried):
    """With gradient accumulation, a trainer takes a step's batches at once, and then works on all of them."""
    arrival, verdicts = Arrival(8, None, False), []
    for batch in range(1, 200):
        arrival.note_pace(1, 0 if batch % accumulation else step_seconds)
        verdicts.append(arrival.hurried)
    assert set(verdicts[32:]) == {hurried}


def test_examples_know_their_row_length_and_origin():
    assert Contents(RUN).examples(0) == [
        (0, 5, ("web", "a.jsonl", 10)),
        (0, 6, ("books", "b.txt", 70_000)),
        (1, 7, ("web", "a.jsonl", 30)),
    ]


def test_a_batch_keeps_the_constructor_of_dict():
    batch = Batch({"input_ids": torch.ones(2)}, use_cache=False)
    moved = batch.to("meta")
    assert moved["input_ids"].is_meta and moved["use_cache"] is False and not batch["input_ids"].is_meta
    assert not hasattr(moved, "info")


def test_a_pickled_batch_carries_nothing_of_the_others():
    among_many = batches_of(numbered_packet(range(32), width=1000).run)[5]
    [alone] = batches_of(numbered_packet([5], width=1000).run)
    assert len(pickle.dumps(among_many)) < len(pickle.dumps(alone)) + 10 < 9000
