import json
import math
import random
import re

import numpy as np
import pytest

from tests.support.cli import output, run
from tests.support.data import GPT2, SMOL, reference, write_jsonl
from tests.support.jobs import LAYOUTS

WORDS = ["whale", "sea", "harpoon", "the", "of", "Ishmael", "鲸鱼", "1851"]


def sentence(rng, most):
    return " ".join(rng.choices(WORDS, k=rng.randint(1, most)))


def stats(server, *arguments, **flags):
    return json.loads(output("stats", "--json", *arguments, server=server.address, **flags))


def test_it_agrees_with_a_count_by_the_reference_tokenizer(server, folder):
    rng, tokenizer, limit = random.Random(0), reference(SMOL), 80
    pairs = [(sentence(rng, 30), sentence(rng, 20)) for _ in range(300)]
    data = write_jsonl(folder / "a.jsonl", [{"prompt": prompt, "response": reply} for prompt, reply in pairs])
    with open(data, "a") as file:
        file.write("{broken\n")
    wholes, kept, trained = [], [], 0
    for prompt, reply in pairs:
        chat = [{"role": "user", "content": prompt}, {"role": "assistant", "content": reply}]
        start = len(tokenizer.apply_chat_template(chat[:1], add_generation_prompt=True)["input_ids"])
        wholes.append(len(tokenizer.apply_chat_template(chat)["input_ids"]))
        if start < limit:
            kept.append(min(wholes[-1], limit))
            trained += min(wholes[-1] - 1, limit) - start  # The last line break is not trained.

    flags = {"data": data, "tokenizer": SMOL, "task": "sft", "max_length": limit, "on_error": "skip"}
    report = stats(server, "--no-shuffle", **flags)
    assert (report["read"], report["delivered"], report["examples"]) == (301, len(kept), len(kept))
    assert (report["tokens"], report["loss_tokens"]) == (sum(kept), trained)
    assert report["trained_share"] == trained / sum(kept)
    assert (report["dropped"], report["skipped"]) == ({"no_label": 300 - len(kept)}, {"unreadable": 1})
    excess = [whole - limit for whole in wholes if whole > limit]
    assert report["cut"] == {"examples": len(excess), "tokens": sum(excess)}
    assert [*report["lengths"].values()] == [
        *np.percentile(kept, [0, 50, 90, 99, 100], method="inverted_cdf")
    ]
    for each in report["histogram"]:
        assert each["examples"] == sum(each["shortest"] <= length <= each["longest"] for length in kept)
    steps = [kept[first : first + 8] for first in range(0, len(kept), 8)]
    assert report["steps"] == len(steps)
    assert report["layouts"]["pad"]["padding_share"] == pytest.approx(
        1 - sum(kept) / sum(max(s) * len(s) for s in steps)
    )
    assert stats(server, world_size=3, **flags)["steps"] == math.ceil(len(kept) / 24)
    assert re.search(r'nothing to train on.*overlong="truncate_left".*cut off', " ".join(report["advice"]))

    text = output("stats", "--no-shuffle", server=server.address, **flags)
    for name, number in [("tokens", sum(kept)), ("trained", trained), ("dropped: no_label", 300 - len(kept))]:
        assert re.search(rf"^  {name} +{number:,} ", text, re.MULTILINE)


def test_each_layouts_figures_are_those_of_its_real_batches(server, folder):
    rng = random.Random(1)
    data = write_jsonl(folder / "a.jsonl", [{"text": sentence(rng, 20)} for _ in range(60)])
    flags = {"data": data, "tokenizer": GPT2, "task": "causal", "max_length": 64, "batch_size": 4}
    report = stats(server, **flags)
    assert set(report["layouts"]) == set(LAYOUTS)
    for layout, totals in report["layouts"].items():
        out = output("preview", server=server.address, layout=layout, batches=99, **flags)
        shapes = re.findall(r"input_ids=int64\[(\d+),(\d+)\]", out)
        assert (totals["steps"], totals["slots"]) == (len(shapes), sum(int(b) * int(n) for b, n in shapes))
    [advice] = report["advice"]
    assert "padding" in advice and "bucket" in advice
    assert stats(server, layout="bucket", **flags)["advice"] == []


def test_a_report_with_no_remark_on_the_records_keeps_its_words_whole(server, folder):
    data = write_jsonl(folder / "a.jsonl", [{"text": "whale"}] * 3)
    out = output("stats", server=server.address, data=data, tokenizer=GPT2, task="causal", max_length=8)
    assert re.search(r"delivered +3 +100\.0%", out)


def test_it_explains_an_epoch_with_no_example(server, folder):
    data = write_jsonl(folder / "\x1b[red].jsonl", [{"text": "one two three four"}])
    flags = {"data": data, "tokenizer": GPT2, "task": "causal", "max_length": 2, "overlong": "drop"}
    text = output("stats", server=server.address, **flags)
    assert "Dropped: 1 of 1 record (longer than max_length). Raise max_length" in text
    assert r"\x1b[red].jsonl" in text


def test_replies_with_no_stop_token_get_the_advice_that_the_trainers_log_promises(server, folder):
    data = write_jsonl(folder / "a.jsonl", [{"prompt": "Sky?", "response": "Blue"}])
    template = "{% for m in messages %}{{ m.role }}:\n{{ m.content }}\n{% endfor %}"
    template += "{% if add_generation_prompt %}assistant:\n{% endif %}"
    flags = {"data": data, "tokenizer": GPT2, "task": "sft", "max_length": 64}
    report = stats(server, option=f"chat_template={template}", **flags)
    assert report["noted"] == {"no_stop_token": 1}
    [advice] = report["advice"]
    assert "no stop token" in advice and "chat_template" in advice


@pytest.mark.parametrize(
    ("env", "sign"), [({}, r"Counting: \d+%, "), ({"FORCE_COLOR": "1", "TERM": "xterm"}, "━")]
)
def test_progress_goes_to_stderr(server, folder, env, sign):
    data = write_jsonl(folder / "a.jsonl", [{"text": f"Record {number}"} for number in range(300)])
    flags = {"data": data, "tokenizer": GPT2, "task": "causal", "max_length": 8, "shuffle_window": 1024}
    result = run("stats", "--json", server=server.address, env=env, **flags)
    assert json.loads(result.out)["examples"] == 300
    assert re.search(sign, result.err)
