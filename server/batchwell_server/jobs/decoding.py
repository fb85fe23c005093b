"""What a client needs to show batches or to check a model, since it has no tokenizer and no task."""

import re
from collections.abc import Iterable
from typing import Any

from batchwell.v1.service_pb2 import DecodeResponse, EncodedText, Token, TokenizerFacts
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
    texts = spell(vocabulary) if wanted else []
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
        model_shifts=task.shifts and task.spec.keys != "megatron",
        separate_labels=isinstance(task, EncoderDecoder),
        label_names=task.label_names,
        left_padding=task.padding_side == "left",
    )


def describe_tokenizer(task: Task[Any]) -> TokenizerFacts:
    vocabulary, suffix = task.vocabulary, " chat template"
    tokens = [""] * vocabulary.size
    for token, index in vocabulary.ids.items():
        tokens[index] = token
    return TokenizerFacts(
        tokens=tokens,
        added_tokens=vocabulary.added_ids,
        samples=[EncodedText(text=text, ids=ids) for text, ids in vocabulary.samples.items()],
        chat_templates={
            name.removesuffix(suffix): text
            for name, text in task.fingerprint().items()
            if name.endswith(suffix)
        },
    )
