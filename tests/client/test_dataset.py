"""Counts, stats and errors, through a real server."""

import pytest

from batchwell import BatchDataset, DataError, SpecError
from tests.support.small_job import write_job


@pytest.mark.parametrize("layout", ["pad", "bucket", "pack", "concat"])
def test_count_is_the_steps_of_the_current_epoch_on_this_world_size(server, folder, layout):
    job = write_job(folder, 60) | {"layout": layout, "batch_size": 2, "shuffle_window": 2048}
    dataset = BatchDataset(server.address, **job, rank=1, world_size=2)
    for epoch in range(3):
        dataset.set_epoch(epoch)
        assert dataset.count() == len(list(dataset)) > 0


def test_an_endless_stream_has_no_count():
    with pytest.raises(SpecError, match="repeat=False"):
        BatchDataset("unix:/nowhere", repeat=True).count()


def test_vocab_size_includes_added_tokens(server, folder):
    assert BatchDataset(server.address, **write_job(folder), added_tokens=["<new>"]).vocab_size == 50258


def test_stats_account_for_every_record_on_every_rank(server, folder, caplog):
    job = write_job(folder, 70, ["{broken"]) | {"overlong": "drop", "on_error": "skip", "world_size": 2}
    for rank in range(2):
        batches = list(dataset := BatchDataset(server.address, **job, rank=rank))
        stats = dataset.stats()
        assert (stats["read"], stats["delivered"], stats["batches"]) == (71, 63, len(batches))
        assert (stats["dropped"], stats["skipped"]) == ({"overlong": 7}, {"unreadable": 1})
    [warning] = caplog.messages
    assert "7 (10%) of 71 records were dropped (overlong: 7)" in warning


def test_much_cutting_is_counted_and_in_the_log(server, folder, caplog):
    list(
        dataset := BatchDataset(server.address, **write_job(folder) | {"max_length": 21}, overlong="truncate")
    )
    assert dataset.stats()["cut"] == {"examples": 20, "tokens": sum(range(21))}
    assert "210 (24%) of 860 tokens were cut" in caplog.text


def test_the_other_split_is_no_loss(server, folder, caplog):
    list(dataset := BatchDataset(server.address, **write_job(folder), split="train", validation_share=0.5))
    assert dataset.stats()["read"] == 40 and dataset.stats()["skipped"]["other_split"] > 5
    assert not caplog.messages


@pytest.mark.parametrize(
    ("change", "kind", "words"),
    [
        ({"data": "missing.jsonl"}, DataError, r"missing\.jsonl"),
        ({"columns": {"text": "body"}}, (SpecError, DataError), "body"),
        ({"task": "casual"}, SpecError, 'Did you mean "causal"'),
        ({"task": {"causal": {"speed": 2}}}, SpecError, "speed"),
        ({"tokenizer": "./no-such-folder"}, SpecError, "no-such-folder"),
        ({"task": "sft", "columns": {"prompt": "text", "response": "text"}}, SpecError, "chat.template"),
        ({"pad_to_multiple_of": 7}, SpecError, "Pass max_length=63"),
    ],
)
def test_a_servers_error_reaches_the_trainer_and_the_server_goes_on(server, folder, change, kind, words):
    job = write_job(folder)
    with pytest.raises(kind, match=words):
        list(BatchDataset(server.address, **job | change))
    assert len(list(BatchDataset(server.address, **job))) == 7


@pytest.mark.parametrize(
    ("records", "lines", "words"),
    [(3, ["{broken"], r"text\.jsonl, line 4"), (0, [], "(?i)empty|no (record|ex)")],
)
def test_broken_or_empty_data_is_a_data_error(server, folder, records, lines, words):
    with pytest.raises(DataError, match=words):
        list(BatchDataset(server.address, **write_job(folder, records, lines)))
