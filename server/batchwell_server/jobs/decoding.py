"""What a client needs to show batches to a person, since it has neither the tokenizer nor the task."""

import re
from collections.abc import Iterable
from typing import Any

from batchwell.v1.service_pb2 import DecodeResponse, Token
from batchwell_server.core.spec import check_range
from batchwell_server.tasks.encoder_decoder import EncoderDecoder
from batchwell_server.tasks.task import Task
from batchwell_server.tokenizer.spelling import spell

# A tokenizer names one mask token at most, but GLM has three and T5 a hundred sentinels.
_MASK_NAME = re.compile(r"[\[<].*(mask|extra_id).*[\]>]", re.IGNORECASE)


def decode(task: Task[Any], ids: Iterable[int]) -> DecodeResponse:
    vocabulary, wanted = task.vocabulary, set(ids)
    check_range("A token id", max(wanted, default=0), 0, vocabulary.size - 1)
    masks = {index for name, index in vocabulary.added_ids.items() if _MASK_NAME.fullmatch(name)}
    texts = spell(vocabulary)
    return DecodeResponse(
        tokens={
            index: Token(
                text=texts[index],
                special=index in vocabulary.special_ids,
                mask=index in masks or index == vocabulary.special_id("mask"),
            )
            for index in wanted
        },
        decoder=task.decoder,
        model_shifts=task.shifts,
        separate_labels=isinstance(task, EncoderDecoder),
        left_padding=task.padding_side == "left",
    )
