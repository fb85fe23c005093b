import pytest

from tests.support.data import SMOL, write_jsonl


@pytest.fixture
def spec_in():
    """Writes 40 chats into a folder, and gives the spec of their 20 batches."""

    def write(folder):
        chats = [{"prompt": f"Say {number}.", "response": str(number)} for number in range(40)]
        data = write_jsonl(folder / "chats.jsonl", chats)
        return {"data": data, "tokenizer": SMOL, "task": "sft", "max_length": 64, "batch_size": 2}

    return write
