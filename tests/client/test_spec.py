import re
from pathlib import Path

import numpy as np
import pytest
import torch

from batchwell import BatchDataset, SpecError
from batchwell._describe.spec import to_spec
from batchwell.v1.spec_pb2 import Spec


def test_keywords_become_the_message():
    spec = to_spec(
        {
            "mixture": {"web": {"data": [Path("a"), "b"], "weight": 2, "columns": {"text": np.int64(1)}}},
            "tokenizer": Path("models/mine"),
            "added_tokens": ("<a>", "<b>"),
            "task": {"sft": {"chat_template": False, "template_args": {"levels": (1, 2.5, None)}}},
            "max_length": np.int32(64),
            "seed": -1,
            "layout": None,
        }
    )
    assert spec == Spec(
        mixture={"web": {"data": ["a", "b"], "weight": 2.0, "columns": {"text": 1}}},
        tokenizer="models/mine",
        added_tokens=["<a>", "<b>"],
        task={
            "name": "sft",
            "options": {"chat_template": False, "template_args": {"levels": [1, 2.5, None]}},
        },
        max_length=64,
        seed=-1,
    )


def test_false_and_zero_are_sent_and_none_is_not():
    spec = to_spec({"shuffle": False, "pad_token_id": 0, "isolate": None})
    assert [field.name for field, _ in spec.ListFields()] == ["pad_token_id", "shuffle"]


@pytest.mark.parametrize(
    ("keywords", "words"),
    [
        ({"max_lenght": 8}, 'Unknown keyword "max_lenght". Did you mean "max_length"?'),
        ({"worldsize": 2}, 'Did you mean "world_size"?'),
        ({"mixture": {"web": {"wieght": 1}}}, 'in mixture["web"]. Did you mean "weight"?'),
        ({"mixture": {"web": "a.jsonl"}}, "mixture[\"web\"] is 'a.jsonl' (str). Pass a dict"),
        ({"max_length": "2048"}, "max_length is '2048' (str). Pass an integer."),
        ({"max_length": 8.5}, "Pass an integer."),
        ({"batch_size": True}, "Pass an integer."),
        ({"batch_size": -1}, "Pass an integer from 0"),
        ({"shuffle": "false"}, "Pass True or False."),
        ({"validation_share": "1%"}, "Pass a number."),
        ({"tokenizer": object()}, "Pass a string."),
        ({"data": {"a", "b"}}, "Pass a string, or a list of strings."),
        ({"data": ["a", 3]}, "data[1] is 3"),
        ({"data": "a\udcff"}, "Pass valid Unicode."),
        ({"columns": ["text"]}, "Pass a dict"),
        ({"task": {"sft": {}, "mlm": {}}}, "one name with its options"),
        ({"task": {"mlm": {"mask_prob": float("nan")}}}, 'task["mlm"]["mask_prob"] is nan'),
        ({"task": {"mlm": {"ids": [2**60]}}}, 'task["mlm"]["ids"][0]'),
        ({"rank": 1}, "go together"),
        ({"rank": 2, "world_size": 2}, "0 <= rank < world_size"),
        ({"rank": 0, "world_size": 1, "group": "dp"}, "Pass only one of them"),
        ({"mesh": "dp"}, "Pass a DeviceMesh"),
        ({"group": "dp"}, "process group"),
        ({"prefetch": -1}, "prefetch is -1"),
        ({"timeout": "1m"}, "timeout is '1m'"),
        ({"device": "gpu"}, "device is 'gpu'"),
        ({"tls": "/no/ca.pem"}, "not a readable file"),
        ({"tls": __file__}, "Pass PEM files"),
        ({"tls": {"cert": __file__}}, "cert and key together"),
        ({"address": "chats/*.jsonl"}, "Files are named with data="),
        ({"address": "http://127.0.0.1:1"}, "with no scheme"),
        ({"address": "localhost"}, '"HOST:PORT"'),
        ({"address": []}, '"HOST:PORT"'),
    ],
)
def test_a_wrong_keyword_is_refused_at_construction(keywords, words):
    with pytest.raises(SpecError, match=re.escape(words)):
        BatchDataset(**{"address": "unix:/nowhere", **keywords})


def test_dense_mask_takes_a_torch_type():
    assert BatchDataset("unix:/nowhere", dense_mask=torch.bfloat16)._spec.dense_mask == "bfloat16"
