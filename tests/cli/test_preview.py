import re
import subprocess
import sys
from pathlib import Path

import grpc
import pytest

from batchwell._describe.spec import to_spec
from batchwell.v1.service_pb2 import DecodeRequest
from batchwell.v1.service_pb2_grpc import BatchServiceStub
from batchwell_server.tasks import TASKS
from tests.support.cli import blocks, output, run
from tests.support.data import BERT, GPT2, SMOL, T5, read_jsonl, write_jsonl
from tests.support.glm import save_glm_tokenizer

PAIRS = [{"prompt": "Sky?", "response": "Blue"}, {"prompt": "And the grass?", "response": "Green"}]
SENTENCE = "the quick brown fox jumps over the lazy dog and runs far away into the dark green forest at night"
CHAT = "<|im_start|>system\nHi<|im_end|>\n<|im_start|>user\nSky?<|im_end|>\n<|im_start|>assistant\n"


@pytest.fixture(scope="module")
def glm(server):
    return save_glm_tokenizer(server.data_root / "preview-glm")


@pytest.fixture
def preview(server, folder):
    def preview(records, *arguments, name="data.jsonl", **flags):
        flags = {"data": write_jsonl(folder / name, records), "max_length": 200} | flags
        return output("preview", "--no-shuffle", *arguments, server=server.address, **flags)

    return preview


def paddings(out):
    return [int(number) for number in re.findall(r"^··· (\d+) padding", out, re.MULTILINE)]


def test_every_task_has_a_test_here():
    source = Path(__file__).read_text()
    assert [name for name in TASKS if f'task="{name}"' not in source] == []


def test_sft_brackets_the_reply_and_its_end(preview):
    out = preview(PAIRS, task="sft", tokenizer=SMOL, option="system=Hi")
    assert blocks(out)[0] == f"{CHAT}⟦Blue<|im_end|>⟧\n"
    assert paddings(out) == [2]


def test_causal_trains_all_but_the_first_token_though_pad_is_eos(preview):
    out = preview([{"text": "One two"}, {"text": "One two three four"}], task="causal", tokenizer=GPT2)
    assert blocks(out) == ["One⟦ two<|endoftext|>⟧", "One⟦ two three four<|endoftext|>⟧"]
    assert paddings(out) == [2]
    assert "8 tokens, 6 trained, 20.0% padding" in out
    assert "input_ids=int64[2,5]" in out


def test_mlm_shows_the_label_of_each_masked_token(preview):
    [text] = blocks(preview([{"text": SENTENCE}], task="mlm", tokenizer=BERT, option="replace_prob=1"))
    restored, masks = re.subn(r"⟪\[MASK\]↦(.*?)⟫", r"\1", text)
    assert (restored, masks) == (f"[CLS] {SENTENCE}[SEP]", 3)


def test_mlm_tells_a_random_replacement_from_a_kept_token(preview):
    options = ["mask_prob=1", "replace_prob=0", "random_prob=0.5"]
    [text] = blocks(preview([{"text": SENTENCE}], task="mlm", tokenizer=BERT, option=options))
    assert "⟦" in text and "⟪" in text and "[MASK]" not in text
    assert re.sub("⟪.*?↦|[⟫⟦⟧]", "", text) == f"[CLS] {SENTENCE}[SEP]"


def test_glm_is_shown_with_left_padding(preview, glm):
    out = preview(PAIRS, task="glm", tokenizer=glm, padding_side="left")
    assert blocks(out)[0] == "Sky?⟪[gMASK]⟫⟦<sop>Blue<eop>⟧"
    assert "row 0\n··· 11 padding\n╭" in out


def test_glm_infill_shows_only_the_shifted_labels_that_the_input_lacks(preview, glm):
    [text] = blocks(preview([{"text": SENTENCE}], task="glm_infill", tokenizer=glm, option="objectives=tail"))
    head, tail = re.fullmatch(r"(.*)⟪\[gMASK\]⟫⟦<sop>([a-z ]+)↦<eop>⟧", text).groups()
    assert head + tail == SENTENCE


def test_prefix_lm_is_shown_from_its_dense_mask(preview):
    out = preview(PAIRS, task="prefix_lm", tokenizer=GPT2)
    assert blocks(out) == ["Sky?⟦Blue<|endoftext|>⟧", "And the grass?⟦Green<|endoftext|>⟧"]
    assert "attention_mask=float32[2,1,6,6]" in out
    assert paddings(out) == [2]


def test_seq2seq_labels_are_apart_even_when_as_wide_as_the_input(preview):
    out = preview([{"prompt": "red", "response": "blue"}], task="seq2seq", tokenizer=T5)
    assert blocks(out) == [" red</s>", "⟦ blue</s>⟧"]
    assert re.findall("^row .*", out, re.MULTILINE) == ["row 0 input", "row 0 labels"]


def test_span_corruption_marks_its_sentinels(preview):
    inputs, labels = blocks(preview([{"text": SENTENCE}], task="span_corruption", tokenizer=T5))
    spans = re.split(r"<extra_id_\d+>", re.fullmatch("⟦<extra_id_0>(.*)</s>⟧", labels)[1])
    for number, span in enumerate(spans):
        inputs = inputs.replace(f"⟪<extra_id_{number}>⟫", span)
    assert inputs == f" {SENTENCE}</s>"


@pytest.mark.parametrize("flags", [{}, {"padding_side": "left"}, {"dense_mask": "float32"}])
def test_preference_shows_each_pair_together(preview, flags):
    records = [
        {"prompt": "Sky?", "chosen": " Deep blue", "rejected": " Red"},
        {"prompt": "Sea?", "chosen": " Wet", "rejected": " Dry as dust"},
    ]
    out = preview(records, task="preference", tokenizer=GPT2, **flags)
    answers = [("Sky?", " Deep blue"), ("Sky?", " Red"), ("Sea?", " Wet"), ("Sea?", " Dry as dust")]
    assert blocks(out) == [f"{prompt}⟦{answer}<|endoftext|>⟧" for prompt, answer in answers]
    assert paddings(out) == [1, 2, 2]
    assert "row 1 rejected" in out


@pytest.mark.parametrize(
    ("task", "tokenizer", "ending"),
    [
        ("sft", SMOL, "assistant\n"),
        ("prefix_lm", GPT2, "Sky?"),
        ("seq2seq", T5, "</s>"),
        ("glm", None, "<sop>"),
    ],
)
def test_prompts_have_no_labels_and_show_their_references(preview, glm, task, tokenizer, ending):
    out = preview(PAIRS, task=task, tokenizer=tokenizer or glm, option="generate=true")
    prompt, reference, *_ = blocks(out)
    assert prompt.endswith(ending) and "⟦" not in prompt
    assert reference == "Blue"


@pytest.mark.parametrize("layout", ["pack", "concat"])
def test_packed_rows_show_each_example_with_its_origin(preview, folder, layout):
    texts = ["One two", "Three four five", "Six"]
    out = preview([{"text": text} for text in texts], task="causal", tokenizer=GPT2, layout=layout)
    records = read_jsonl(folder / "data.jsonl")
    offsets = re.findall(rf"^╭ {folder.name}/data.jsonl @(\d+) ", out, re.MULTILINE)
    assert [re.sub("[⟦⟧]|<.*>", "", text) for text in blocks(out)] == [
        records[int(at)]["text"] for at in offsets
    ]
    assert len(offsets) == 3 and "row 1" not in out
    assert paddings(out) == [200 - 9]


def test_a_mixture_names_its_sources_and_stops(server, folder):
    mixture = []
    for name in ("web", "books"):
        mixture += [
            f"{name}.data={write_jsonl(folder / f'{name}.jsonl', [{'text': name}])}",
            f"{name}.weight=1",
        ]
    flags = {"task": "causal", "tokenizer": GPT2, "max_length": 8, "batch_size": 2, "batches": 3}
    out = output("preview", "--repeat", server=server.address, mixture=mixture, **flags)
    assert sorted(re.findall(r"╭ (\w+): \w+/\1.jsonl", out)) == ["books"] * 3 + ["web"] * 3
    assert re.findall(r"^step (\d)", out, re.MULTILINE) == ["0", "1", "2"]


def test_a_character_of_several_tokens_is_whole_unless_a_cut_splits_it(preview):
    records = [{"text": "A 鲸鱼 🐋 é"}]
    assert blocks(preview(records, task="causal", tokenizer=GPT2)) == ["A⟦ 鲸鱼 🐋 é<|endoftext|>⟧"]
    cut = preview([{"text": "A a🐋"}], task="causal", tokenizer=GPT2, max_length=3, overlong="truncate")
    assert blocks(cut) == [r"A⟦ a\xf0\x9f⟧"]


@pytest.mark.parametrize("env", [{}, {"FORCE_COLOR": "1", "TERM": "xterm"}])
def test_escapes_and_markup_stay_text(preview, env):
    text = "\x1b[2J\x1b]0;x\x07\x9b\r\u202e[bold red]:smile:[/]⟧\n╭ forged"
    record = {"prompt": text, "response": text}
    out = preview(
        [record],
        name="\x1b[2J[red]\n.jsonl",
        task="prefix_lm",
        tokenizer=GPT2,
        option="generate=true",
        env=env,
    )
    plain = re.sub(r"\x1b\[[\d;]*m", "", out)
    assert (plain != out) == bool(env)
    assert blocks(plain) == [r"\x1b[2J\x1b]0;x\x07\x9b\r\u202e[bold red]:smile:[/]\u27e7" + "\n╭ forged"] * 2
    assert plain.count(r"\x1b[2J[red]\n.jsonl") == 2
    assert plain.replace("\n", "").isprintable()


def test_an_error_spells_out_the_escapes_that_it_quotes(server, folder):
    (folder / "\x1b[2J.jsonl").write_text('{"text": "fine"}\n{broken\n')
    result = run("preview", server=server.address, data=folder, task="causal", tokenizer=GPT2, max_length=8)
    assert result.status == 1
    assert r"\x1b[2J.jsonl" in result.err and "\x1b" not in result.err


def test_a_spec_with_no_whole_step_points_to_stats(server, folder):
    data = write_jsonl(folder / "long.jsonl", [{"text": SENTENCE}])
    flags = {"data": data, "task": "causal", "tokenizer": GPT2, "max_length": 64, "last_step": "drop"}
    result = run("preview", server=server.address, **flags)
    assert result.status == 1 and "batchwell stats" in result.err


def test_the_server_refuses_an_id_outside_the_vocabulary(server, folder):
    data = write_jsonl(folder / "a.jsonl", [{"text": "a"}])
    spec = to_spec({"data": data, "task": "causal", "tokenizer": GPT2, "max_length": 4, "batch_size": 1})
    with grpc.insecure_channel(server.address) as channel, pytest.raises(grpc.RpcError) as caught:
        BatchServiceStub(channel).Decode(DecodeRequest(spec=spec, ids=[50257]))
    assert caught.value.code() == grpc.StatusCode.INVALID_ARGUMENT


def test_with_no_address_and_no_torch_it_starts_a_private_server(tmp_path, monkeypatch):
    (tmp_path / "sitecustomize.py").write_text("import sys; sys.modules['torch'] = None")
    monkeypatch.setenv("PYTHONPATH", str(tmp_path))
    monkeypatch.delenv("BATCHWELL_ADDRESS", raising=False)
    write_jsonl(tmp_path / "a.jsonl", [{"text": "One two"}])
    (tmp_path / "spec.yaml").write_text(f"data: a.jsonl\ntokenizer: {GPT2}\ntask: causal\nmax_length: 8\n")
    command = [sys.executable, "-m", "batchwell_server", "preview", "spec.yaml"]
    done = subprocess.run(command, cwd=tmp_path, capture_output=True, encoding="utf-8")
    assert blocks(done.stdout) == ["One⟦ two<|endoftext|>⟧"], done.stderr


def test_kto_shows_each_row_with_its_mismatched_one_and_its_label(preview):
    records = [pair | {"label": label} for pair, label in zip(PAIRS, (True, False), strict=True)]
    out = preview(records, task="kto", tokenizer=GPT2)
    assert blocks(out)[:2] == ["Sky?⟦Blue<|endoftext|>⟧", "Sky?⟦Green<|endoftext|>⟧"]
    assert re.findall("^(?:row|label).*", out, re.MULTILINE)[:3] == ["row 0", "row 0 KL", "label: True"]


@pytest.mark.parametrize(
    ("labels", "shown"), [(["sad", "glad"], "sad"), ([["b", "a"], []], "a, b"), ([0.5, 2], "0.5")]
)
def test_classification_shows_a_rows_label_by_name(preview, labels, shown, tmp_path):
    records = [{"text": "Oh no", "label": label} for label in labels]
    out = preview(records, task="classification", tokenizer=BERT)
    assert blocks(out)[0] == "[CLS] oh no[SEP]" and f"\nlabels: {shown}\n" in out
    preview(records, task="classification", tokenizer=BERT, html=tmp_path / "page.html")
    assert f'<p class="text">{shown}</p>' in (tmp_path / "page.html").read_text(encoding="utf-8")


def test_token_classification_shows_each_tag_on_its_token(preview):
    out = preview([{"words": "Ada Lovelace", "tags": "B I"}], task="token_classification", tokenizer=BERT)
    assert blocks(out) == ["[CLS]⟦ ada↦B love↦I⟧lace[SEP]"]


def test_embedding_shows_each_text_of_a_row(preview):
    records = [
        {"anchor": "a", "positive": "b c", "negative": "d"},
        {"anchor": "e", "positive": "f", "negative": "g"},
    ]
    out = preview(records, task="embedding", tokenizer=BERT)
    assert blocks(out)[:3] == ["[CLS] a[SEP]", "[CLS] b c[SEP]", "[CLS] d[SEP]"]
    assert "row 1 negative" in out and paddings(out) == [1]
