"""A field with a unique marker, at a random place in a record, is never lost in silence."""

import json
import random

import pytest

from batchwell.errors import DataError
from batchwell_server.tasks import TASKS
from batchwell_server.tokenizer.tokenizer import Tokenizer
from tests.support.records import encode_file
from tests.support.sources import save
from tests.support.templates import CHATML, TEMPLATES
from tests.support.tokenizers import load_tokenizer, token_a_byte

TRIALS = 6
FORMATS = ("jsonl", "json", "parquet", "arrow", "csv", "tsv")

USER, REPLY = {"role": "user", "content": "Why?"}, {"role": "assistant", "content": "Because."}
OTHER = {"role": "assistant", "content": "Who knows."}
FUNCTION = {"name": "add", "arguments": {"x": "one"}}
SCHEMA = {"name": "add", "description": "Adds", "parameters": {"properties": {"x": {"type": "string"}}}}
TEXT, IDS, PAIRED = {"text": "T"}, {"input_ids": [70, 71]}, {"prompt": "Q", "response": "A"}
PROMPTS = [PAIRED, {"instruction": "Q", "input": "I", "output": "A"}, {"question": "Q", "answer": "A"}]
NESTED = {"instruction": "Q", "instances": [{"output": "A"}]}
CHATS = [
    {"messages": [USER, REPLY]},
    {
        "messages": [{"role": "system", "content": "S"}, USER, REPLY, USER | {"content": "And?"}],
        "response": "B",
    },
    {"conversations": [{"from": "human", "value": "Q"}, {"from": "gpt", "value": "A"}]},
    {"messages": [one | {"content": [{"type": "text", "text": one["content"]}]} for one in (USER, REPLY)]},
    {"messages": [USER, REPLY], "chat_template_kwargs": {"enable_thinking": False}, "documents": [TEXT]},
    {
        "messages": [
            USER,
            REPLY | {"tool_calls": [{"type": "function", "function": FUNCTION}]},
            {"role": "tool", "content": "2"},
            OTHER,
        ],
        "tools": [{"type": "function", "function": SCHEMA}],
    },
    {"messages": [USER, REPLY, {"role": "function_call", "content": json.dumps(FUNCTION)}]},
    {"prompt": [USER], "completion": [REPLY]},
    {"question": "Q", "answer": "A", "history": [USER, OTHER]},
    *PROMPTS,
    NESTED,
]
PAIRS = [
    {"prompt": "Q", "chosen": "A", "rejected": "B"},
    {"chosen": "Q A", "rejected": "Q B"},
    {"prompt": [USER], "chosen": [REPLY], "rejected": [OTHER]},
    {"chosen": [USER, REPLY], "rejected": [USER, OTHER]},
    {"messages": [USER, REPLY], "rejected_response": "B"},
    {"input": {"messages": [USER]}, "preferred_output": [REPLY], "non_preferred_output": [OTHER]},
]
QWEN = {"chat_template": TEMPLATES["qwen3"]}
LABELS = {"labels": ["a", "b"]}
SETTINGS = {
    "causal": ("causal", {}, [TEXT, IDS]),
    "mlm": ("mlm", {}, [TEXT, IDS]),
    "span_corruption": ("span_corruption", {}, [TEXT, IDS]),
    "glm_infill": ("glm_infill", {}, [TEXT]),
    "glm": ("glm", {}, PROMPTS),
    "prefix_lm": ("prefix_lm", {}, PROMPTS),
    "seq2seq": ("seq2seq", {}, [*PROMPTS, NESTED]),
    "seq2seq prompts": ("seq2seq", {"generate": True}, [*PROMPTS, {"question": "Q"}]),
    "sft": ("sft", QWEN, [*CHATS, IDS]),
    "sft, a template that prints little": ("sft", {"chat_template": CHATML}, CHATS[:5] + CHATS[7:]),
    "sft, no template": ("sft", {"chat_template": False}, PROMPTS),
    "sft prompts": ("sft", QWEN | {"generate": True}, [*CHATS, {"messages": [USER]}]),
    "preference": ("preference", QWEN, [PAIRS[0], *PAIRS[2:]]),
    "preference, no template": ("preference", {"chat_template": False}, PAIRS[:2]),
    "each reply": ("sft", QWEN | {"train_on": "each"}, [CHATS[0], CHATS[4], CHATS[7]]),
    "kto": ("kto", QWEN, [shape | {"label": True} for shape in (PAIRED, CHATS[0], CHATS[7])]),
    "classification": (
        "classification",
        LABELS | {"problem_type": "single_label_classification"},
        [TEXT | {"label": "a"}, {"premise": "P", "hypothesis": "H", "label": "b"}],
    ),
    "token_classification": ("token_classification", LABELS, [{"tokens": ["T", "U"], "tags": ["a", "b"]}]),
    "embedding": ("embedding", {}, [{"anchor": "Q", "positive": "A"}, {"query": "Q", "pos": ["A"]}]),
}
# Names that mean something somewhere, in some spelling, and names that mean nothing.
NAMES = """text Text content value context Context input passage history system tools documents prompt
question response answer output solution chosen rejected messages reasoning reasoning_content thinking weight
loss label labels chat_template_kwargs name id role from arguments parameters description image tool_call
function_call tool_calls attention_mask note x.y""".split()  # noqa: SIM905


@pytest.fixture(scope="module")
def tokenizer(tmp_path_factory):
    special = ["<|im_start|>", "<|im_end|>", "[gMASK]", "[sMASK]", "<sop>", "<eop>"]
    sentinels = [f"<extra_id_{number}>" for number in range(400)]
    folder = tmp_path_factory.mktemp("tokenizer")
    token_a_byte(special + sentinels, eos_token="</s>", mask_token="[MASK]").save_pretrained(folder)
    return Tokenizer(load_tokenizer("bytes", folder, (), False))


def objects_in(value):
    if isinstance(value, dict):
        yield value
    for item in value.values() if isinstance(value, dict) else value if isinstance(value, list) else ():
        yield from objects_in(item)


def with_marker(record, marker, rng):
    record = json.loads(json.dumps(record))
    owner = rng.choice(list(objects_in(record)))
    name = rng.choice([name for name in NAMES if name not in owner])
    owner[name] = rng.choice(
        [marker, marker, marker, [marker], {"inner": marker}, [USER | {"content": marker}]]
    )
    return record


def saved(path, record):
    """A table of text holds structured values as JSON."""
    if path.suffix in (".csv", ".tsv"):
        record = {key: one if isinstance(one, str) else json.dumps(one) for key, one in record.items()}
    return save(path, [record])


def test_every_task_is_tried():
    assert {task for task, _, _ in SETTINGS.values()} == set(TASKS)


@pytest.mark.parametrize("suffix", FORMATS)
@pytest.mark.parametrize("setting", SETTINGS)
def test_a_marker_is_in_the_tokens_or_refused_or_counted(tmp_path, tokenizer, setting, suffix):
    task, options, shapes = SETTINGS[setting]
    rng, refused, tried = random.Random(f"{setting} {suffix}"), 0, 0
    for number, shape in enumerate(shapes):
        columns = {"response": "instances.0.output"} if shape is NESTED else {}

        def encode(record, name, columns=columns):
            path = saved(tmp_path / f"{name}.{suffix}", record)
            return encode_file(path, task, options, tokenizer, columns=columns)

        if suffix in ("csv", "tsv") and (shape is NESTED or shape in PAIRS[3::2]):
            continue  # A path can't lead into a string, and the sides of a pair are text there.
        assert len(encode(shape, number).texts) == 1
        for trial in range(TRIALS):
            marker = f"zmarker{trial}"
            record = with_marker(shape, marker, rng)
            try:
                saved(tmp_path / f"trial.{suffix}", record)
            except (ValueError, TypeError):
                continue  # Arrow has no type for it.
            tried += 1
            try:
                encoded = encode(record, f"{number}-{trial}")
            except DataError:
                refused += 1
                continue
            if marker not in "".join(encoded.texts + encoded.references):
                assert any(holds(record, field, marker) for field in encoded.group("unused")), (
                    record,
                    encoded.counts,
                )
    assert refused < tried / 2


def holds(value, field, marker):
    """Whether the marker stands under this name of an unused field. Lists are passed through."""
    if not field or isinstance(value, str):
        return marker in json.dumps(value)
    if isinstance(value, list):
        index, _, rest = field.partition(".")
        return any(
            holds(item, rest if index.isdecimal() or index == "*" else field, marker) for item in value
        )
    keys = (key for key in value if f"{field}.".startswith(f"{key}.")) if isinstance(value, dict) else ()
    return any(holds(value[key], field[len(key) + 1 :], marker) for key in keys)
