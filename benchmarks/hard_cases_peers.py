"""The work of `hard_cases` with `datasets` streaming. Each function sets up one pass and gives it back."""

import itertools
import json
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
from torch.utils.data import DataLoader
from transformers import AutoTokenizer, DataCollatorForLanguageModeling, DataCollatorForSeq2Seq

from benchmarks.hard_cases import Record, template
from benchmarks.peers import Columns, Pass, _attended, _columns, _slots, _stream


def text(path: Path, scratch: Path, workers: int, spec: Record, masks: bool = False) -> Pass:
    """Unless it `masks` for `mlm`, it gives only `input_ids`."""
    tokenizer = AutoTokenizer.from_pretrained(spec["tokenizer"])
    rows = partial(_text_rows, tokenizer, spec["max_length"])
    stream = _stream(path, scratch, workers).map(rows, batched=True, remove_columns=_columns(path))
    mask = DataCollatorForLanguageModeling(tokenizer) if masks else None
    loader = DataLoader(stream.with_format("torch"), spec["batch_size"], collate_fn=mask, num_workers=workers)
    return partial(_slots, loader)


masked_text = partial(text, masks=True)


def chats(path: Path, scratch: Path, workers: int, spec: Record, template_name: str) -> Pass:
    """With the twin of the template that has generation tags, which it needs for its labels."""
    tokenizer = AutoTokenizer.from_pretrained(spec["tokenizer"])
    tokenizer.add_tokens(spec["added_tokens"])
    tokenizer.chat_template = template(f"{template_name}_training")
    rows = partial(_chat_rows, tokenizer, spec["max_length"])
    stream = _stream(path, scratch, workers).map(rows, batched=True, remove_columns=_columns(path))
    collator = DataCollatorForSeq2Seq(tokenizer)
    return partial(
        _attended, DataLoader(stream, spec["batch_size"], collate_fn=collator, num_workers=workers)
    )


def _text_rows(tokenizer: Any, length: int, batch: Columns) -> Columns:
    documents = tokenizer(
        batch["text"], return_attention_mask=False, return_token_type_ids=False, verbose=False
    )
    ids = np.fromiter(itertools.chain.from_iterable(documents["input_ids"]), np.int32)
    return {"input_ids": list(ids[: len(ids) - len(ids) % length].reshape(-1, length))}


def _chat_rows(tokenizer: Any, length: int, batch: Columns) -> Columns:
    encode = partial(
        tokenizer.apply_chat_template, return_assistant_tokens_mask=True, truncation=True, max_length=length
    )
    if "tools" in batch:  # A call takes one list of tools.
        records = zip(batch["messages"], batch["tools"], strict=True)
        each = [encode(messages, tools=json.loads(tools)) for messages, tools in records]
        encoded = {key: [one[key] for one in each] for key in ("input_ids", "assistant_masks")}
    else:
        encoded = encode(batch["messages"])
    pairs = zip(encoded["input_ids"], encoded["assistant_masks"], strict=True)
    labels = [[token if trained else -100 for token, trained in zip(*pair, strict=True)] for pair in pairs]
    return {"input_ids": encoded["input_ids"], "labels": labels}
