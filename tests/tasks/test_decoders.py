"""The decoder tasks' batches in small models: losses, what a query sees, and generation."""

import pytest
import torch
from torch.nn.functional import logsigmoid
from transformers import AutoTokenizer

from tests.support.glm import save_glm_tokenizer
from tests.support.glm_model import TinyGlm
from tests.support.tasks import dataset_of, tiny_llama

VOCABULARY = 262
PAD, MASK, GMASK, SMASK, SOP, EOP = range(256, VOCABULARY)
TEMPLATE = (
    "{% for m in messages %}<sop>{{ m.role }}\n{{ m.content }}<eop>{% endfor %}"
    "{% if add_generation_prompt %}<sop>assistant\n{% endif %}"
)
# A prompt's last character is its only ":", and an example's last token its only eop.
RECORDS = [
    {"text": prompt + answer, "prompt": prompt, "response": answer, "chosen": answer, "rejected": "no idea"}
    for prompt, answer in [("sky:", "blue"), ("fresh grass:", "green"), ("a:", "b"), ("red wine:", "red")]
]


@pytest.fixture(scope="module")
def tokenizer(server):
    tokenizer = AutoTokenizer.from_pretrained(save_glm_tokenizer(server.data_root / "decoders"))
    tokenizer.chat_template = TEMPLATE
    tokenizer.save_pretrained(tokenizer.name_or_path)
    return tokenizer


@pytest.fixture
def make(server, folder, tokenizer):
    return lambda task, records=RECORDS, **keywords: dataset_of(
        server, folder, records, tokenizer=tokenizer.name_or_path, task=task, **keywords
    )


def model_for(task, attention="sdpa"):
    return TinyGlm(VOCABULARY, task == "glm") if "glm" in task else tiny_llama(VOCABULARY, attention)


def loss_of(model, batch):
    if "completion_mask" not in batch:
        return model(**batch).loss
    scores = model(batch["input_ids"], batch["attention_mask"]).logits[:, :-1].log_softmax(-1)
    scores = scores.gather(2, batch["input_ids"][:, 1:, None])[..., 0] * batch["completion_mask"][:, 1:]
    chosen, rejected = (scores.sum(1) / batch["completion_mask"].sum(1)).chunk(2)
    return -logsigmoid(chosen - rejected).mean()


@pytest.mark.parametrize(
    ("task", "layout"),
    [
        (task, layout)
        for task in ("causal", "sft", "prefix_lm", "glm", "glm_infill")
        for layout in ("pad", "pack")
    ]
    + [("causal", "concat"), ("preference", "pad")],
)
def test_the_loss_falls(make, task, layout):
    dataset, model, losses = make(task, layout=layout, repeat=True, shuffle=True), model_for(task), []
    optimizer = torch.optim.Adam(model.parameters(), 0.01)
    for _, batch in zip(range(30), dataset, strict=False):
        loss = loss_of(model, batch)
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        losses.append(loss.item())
    assert sum(losses[-5:]) / 5 < losses[0] / 2


def influence(model, batch, row):
    """For each query and key, whether another token at the key changes the query's logits."""
    width = batch["input_ids"].shape[1]
    copies = {key: value[[row] * width] for key, value in batch.items() if key != "labels"}
    changed = (copies["input_ids"] + torch.eye(width, dtype=torch.int64)) % VOCABULARY
    with torch.no_grad():
        return (model(**copies).logits != model(**copies | {"input_ids": changed}).logits).any(-1).T


def may_see(ids, task, colon):
    """What each real token may see, from the ids alone."""
    real = [index for index, token in enumerate(ids) if token != PAD]
    examples = [[]]
    for index in real:
        examples[-1].append(index)
        if ids[index] == EOP:
            examples.append([])
    for example in filter(None, examples):
        tokens = [ids[index] for index in example]
        prefix = tokens.index(SOP) if "glm" in task else tokens.index(colon) + 1 if task == "prefix_lm" else 0
        for place, query in enumerate(example):
            yield query, example[: max(prefix, place + 1)]


SIDES = [{"padding_side": "right"}, {"padding_side": "left"}]
PACKED = {"layout": "pack", "max_length": 32}


@pytest.mark.parametrize(
    ("task", "keywords", "attention"),
    [("glm", keywords, None) for keywords in (*SIDES, PACKED)]
    + [("glm_infill", keywords, None) for keywords in SIDES]
    + [
        (task, keywords | {"dense_mask": "float32"}, attention)
        for task in ("prefix_lm", "causal", "sft")
        for keywords in (*SIDES, PACKED)
        for attention in ("sdpa", "eager")
    ],
    ids=str,
)
def test_a_query_depends_on_the_tokens_that_it_may_see_and_on_no_other(
    make, tokenizer, task, keywords, attention
):
    options = {"sft": {"chat_template": False}, "glm_infill": {"density": 0.5, "mean_span": 1.5}}
    (batch,) = make({task: options.get(task, {})}, **keywords)
    model = model_for(task, attention)
    for row, ids in enumerate(batch["input_ids"].tolist()):
        changes = influence(model, batch, row)
        for query, keys in may_see(ids, task, tokenizer.vocab[":"]):
            assert changes[query].nonzero()[:, 0].tolist() == keys


def test_a_packed_infilling_example_gets_the_logits_that_it_gets_alone(make):
    (alone,), (packed,), model = (
        make("glm_infill"),
        make("glm_infill", layout="pack"),
        model_for("glm_infill"),
    )
    assert len(packed["input_ids"]) == 1
    assert model(**packed).loss.item() == pytest.approx(model(**alone).loss.item(), rel=1e-5)


def write_alone(model, task, tokenizer, prompt, count):
    """Greedy decoding with no pad and no cache, under the mask and positions of training."""
    if task == "sft":
        messages = [{"role": "user", "content": prompt}]
        ids = tokenizer.apply_chat_template(messages, add_generation_prompt=True, return_dict=False)
    else:
        ids = tokenizer.encode(prompt) + [GMASK, SOP] * (task == "glm")
    prefix = {"sft": 0, "prefix_lm": len(ids), "glm": len(ids) - 1}[task]
    for _ in range(count):
        places = torch.arange(len(ids))
        blocked = ((places > places[:, None]) & (places >= prefix))[None, None]
        if task == "glm":
            positions = torch.stack([places.clamp(max=prefix - 1), (places - prefix + 1).clamp(min=0)])
            output = model(torch.tensor([ids]), blocked, positions[None])
        else:
            output = model(torch.tensor([ids]), blocked * torch.finfo().min)
        ids.append(output.logits[0, -1].argmax().item())
    return ids[-count:]


@pytest.mark.parametrize(
    ("task", "attention"),
    [("glm", None), ("sft", "sdpa"), ("sft", "eager"), ("prefix_lm", "sdpa"), ("prefix_lm", "eager")],
)
@pytest.mark.parametrize("batch_size", [4, 1])
def test_greedy_output_of_a_left_padded_batch_is_that_of_each_prompt_alone(
    make, tokenizer, task, attention, batch_size
):
    model, written, references = model_for(task, attention), [], []
    for batch in make({task: {"generate": True}}, batch_size=batch_size):
        assert (batch["input_ids"][:, 0] == PAD).sum() == batch_size - 1
        written += model.generate(**batch, max_new_tokens=8)[:, -8:].tolist()
        references += batch.info.references
    assert written == [write_alone(model, task, tokenizer, record["prompt"], 8) for record in RECORDS]
    assert references == [record["response"] for record in RECORDS]


def test_without_is_causal_a_prefix_lm_would_write_something_else(make):
    (batch,), model = make({"prefix_lm": {"generate": True}}), model_for("prefix_lm")
    written = model.generate(**batch, max_new_tokens=8)
    del batch["is_causal"]
    assert not model.generate(**batch, max_new_tokens=8).equal(written)
