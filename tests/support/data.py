"""Data and tokenizers that many tests use."""

import json
from functools import cache
from pathlib import Path

import pytest

SMOL = "HuggingFaceTB/SmolLM2-135M-Instruct"
GPT2 = "openai-community/gpt2"
BERT = "google-bert/bert-base-uncased"
T5 = "google-t5/t5-small"

ROOT = Path(__file__).parents[2]
SHARED = ROOT.parent / "shared"


def shared(name):
    """A public file that is kept beside the repository. The test is skipped without it."""
    if not (SHARED / name).exists():
        pytest.skip(f"../shared/{name} is not here")
    return SHARED / name


@cache
def reference(name):
    """The `transformers` tokenizer. Don't change it: tests share it."""
    from transformers import AutoTokenizer

    return AutoTokenizer.from_pretrained(name)


def write_jsonl(path, records):
    """Gives the path as a string, ready for `data=`."""
    path.write_text("".join(json.dumps(record) + "\n" for record in records))
    return str(path)


def read_jsonl(path):
    """The records by the byte offset of their line, as origins number them."""
    records, offset = {}, 0
    for line in Path(path).read_bytes().splitlines(keepends=True):
        records[offset] = json.loads(line)
        offset += len(line)
    return records
