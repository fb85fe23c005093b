"""The post-training programs of docs/guides/ have the losses of each library's own data path."""

from itertools import chain

import pytest

from batchwell import SpecError
from tests.support import recipes
from tests.support.data import write_jsonl
from tests.support.jobs import sentences
from tests.support.tiny_models import CHATS, PAIRS

# Ten records: two whole batches of four, and a short one.
TEXTS = sentences(30)
CHAT_PAIRS = [
    {
        key: [{"role": "user" if key == "prompt" else "assistant", "content": text}]
        for key, text in pair.items()
    }
    for pair in PAIRS[:10]
]
RECORDS = {
    "Reward models": [pair | {"margin": at / 3} for at, pair in enumerate(CHAT_PAIRS)],
    "KTO": [
        {
            "prompt": pair["prompt"],
            "completion": pair["chosen" if at % 3 else "rejected"],
            "label": at % 3 > 0,
        }
        for at, pair in enumerate(CHAT_PAIRS)
    ],
    "Taggers": [
        {"tokens": text.split(), "tags": [len(word) % 3 for word in text.split()]} for text in TEXTS[:10]
    ],
    "Embeddings": [
        dict(zip(("anchor", "positive", "negative"), TEXTS[at::10], strict=True)) for at in range(10)
    ],
}
CLASSES = {
    "one class": [at % 3 for at in range(10)],
    "several": [[float(at >> bit & 1) for bit in range(3)] for at in range(10)],
    "regression": [at / 4 - 1 for at in range(10)],
}
# A classifier's recipe, on all records in batches of four.
UNSPLIT = {r'"validation_share": 0.1, | split="\w+",': "", "32": "4", r"(?s)predicted = .*": ""}


@pytest.fixture(scope="module")
def bert(tmp_path_factory):
    return recipes.save_bert(tmp_path_factory.mktemp("bert"), width=16, dropout=0)


@pytest.fixture
def run(launch, tiny, bert, tmp_path):
    def run(function, title, records, *, ranks=1, **keywords):
        model = bert if title in ("Classifiers", "Taggers", "Embeddings") else tiny.folder
        data = records if isinstance(records, str) else write_jsonl(tmp_path / "data.jsonl", records)
        return launch(ranks, function, title, str(model), data, str(tmp_path / "output"), **keywords)

    return run


@pytest.mark.parametrize(
    "title", ["Reward models", "KTO", "Embeddings", pytest.param("Taggers", marks=pytest.mark.slow)]
)
def test_tensors_and_first_losses_are_the_librarys_own(run, title):
    [(ours, theirs)] = run(recipes.beside_the_library, title, RECORDS[title])
    assert ours.batches == theirs.batches
    assert ours.losses == pytest.approx(theirs.losses, abs=5e-6) and len(set(ours.losses)) == 3


@pytest.mark.parametrize(
    "kind", ["regression", *(pytest.param(kind, marks=pytest.mark.slow) for kind in ("one class", "several"))]
)
def test_a_classifiers_first_losses_are_the_librarys_own(run, kind):
    records = [
        {"text": a, "text_pair": b, "label": c}
        for a, b, c in zip(TEXTS, TEXTS[10:], CLASSES[kind], strict=False)
    ]
    [(ours, theirs)] = run(recipes.beside_the_library, "Classifiers", records, edits=UNSPLIT)
    assert ours.batches == theirs.batches
    assert ours.losses == pytest.approx(theirs.losses, abs=5e-6) and len(set(ours.losses)) == 3


@pytest.mark.parametrize(
    "cases", [["triplets"], pytest.param(["kto", "regression", "gathered"], marks=pytest.mark.slow)]
)
def test_a_rank_with_only_filler_leaves_the_loss_as_it_is(launch, tiny, bert, tmp_path, cases):
    """Five records: the second step has one, so the second rank has only filler."""
    # With one answer for all, the mismatched rows are the same however the rows are dealt.
    judged = [{"prompt": text, "completion": " yes", "label": at > 0} for at, text in enumerate(TEXTS[:5])]
    scored = [{"text": text, "label": at - 0.5} for at, text in enumerate(TEXTS[:5])]
    triplets, gathering = RECORDS["Embeddings"][:5], "Loss(model, gather_across_devices=True)"
    known = {
        "kto": ("KTO", tiny.folder, judged, {}),
        "triplets": ("Embeddings", bert, triplets, {"MultipleNegativesRanking": "Triplet"}),
        "regression": ("Classifiers", bert, scored, UNSPLIT),
        "gathered": ("Embeddings", bert, triplets, {r"Loss\(model\)": gathering}),
    }

    def results(ranks):
        size = {r'(batch_size(=|": ))4': rf"\g<1>{4 // ranks}"}
        runs = [
            (title, model, write_jsonl(tmp_path / f"{case}.jsonl", records), edits | size)
            for case in cases
            for title, model, records, edits in [known[case]]
        ]
        return launch(ranks, recipes.follow_each, runs, str(tmp_path / "output"))[-1]

    for alone, second in zip(results(1), results(2), strict=True):
        assert [[1]] in second.batches[-1].values()
        assert second.losses == pytest.approx(alone.losses, rel=1e-5)


@pytest.mark.slow
def test_each_source_of_a_mixture_has_its_own_loss(run, tmp_path):
    scored = [
        {"sentence1": a, "sentence2": b, "score": 0.5} for a, b in zip(TEXTS[:8], TEXTS[8:], strict=False)
    ]
    second = write_jsonl(tmp_path / "b.jsonl", scored)
    mixture = f"mixture=dict(a=dict(data=data, weight=1), b=dict(data={second!r}, weight=1))"
    edits = {
        "data=data": f"{mixture}, repeat=True",
        "import Multiple": "import CosineSimilarityLoss, Multiple",
        r"loss = (Multiple\w+\(model\))": r"loss = {'a': \1, 'b': CosineSimilarityLoss(model)}",
        r"trainer.train\(\)": "trainer.train(); trainer.evaluate(BatchDataset(data=data, tokenizer=name, "
        "task='embedding', max_length=64, batch_size=4))",
    }
    with pytest.raises(SpecError, match='loss has no entry for the source "data"'):
        run(recipes.follow, "Embeddings", RECORDS["Embeddings"], edits=edits)
    edits.popitem()
    [result] = run(recipes.follow, "Embeddings", RECORDS["Embeddings"], edits=edits, steps=2)
    assert result.losses[0] > 1 > result.losses[1]


@pytest.mark.slow
def test_dpo_takes_the_reference_from_the_records(run):
    title = "DPO from stored log-probabilities"
    records = [
        pair | {"ref_chosen_logps": -40.0 - at, "ref_rejected_logps": -30.0}
        for at, pair in enumerate(CHAT_PAIRS)
    ]
    [(ours, theirs)] = run(recipes.beside_the_library, title, records)
    assert ours.batches == theirs.batches and ours.losses == pytest.approx(theirs.losses, abs=5e-6)
    with pytest.raises(SpecError, match=r"reads ref_chosen_logps and ref_rejected_logps .*data.jsonl @0"):
        run(recipes.follow, title, CHAT_PAIRS)


def test_other_label_ids_or_another_pad_id_are_refused(launch, tiny, tmp_path):
    records = [{"text": text, "label": "abc"[at % 3]} for at, text in enumerate(TEXTS[:6])]
    data = write_jsonl(tmp_path / "data.jsonl", records)
    reordered = UNSPLIT | {r"trainer.train\(\)": "trainer.evaluate()", "train.label_names": "['b', 'a', 'c']"}
    edits = (
        reordered,
        reordered | {r"\*\*train.label_config": "num_labels=3"},
        UNSPLIT | {"label_config": "label_config, pad_token_id=1"},
    )
    runs = [("Classifiers", tiny.folder, data, one) for one in edits]
    [(named, unnamed, padded)] = launch(1, recipes.follow_each, runs, str(tmp_path / "output"))
    assert "model has the 3 labels ['a', 'b', 'c']" in named
    assert "train_dataset has the labels ['a', 'b', 'c'], and this dataset ['b', 'a', 'c']" in unnamed
    assert "config, 1, and the batches are padded with 0" in padded


@pytest.mark.parametrize(
    ("ranks", "settings", "saved"),
    [pytest.param(2, {"num_iterations": 1}, 2, marks=pytest.mark.slow), (1, {"num_iterations": 2}, 1)],
)
def test_grpo_gets_groups_of_prompts_with_their_columns_and_resumes(run, tiny, ranks, settings, saved):
    """On two ranks, three completions each: so a group spans both. On one, a checkpoint amid a generation."""
    records = [
        {"question": chat[0]["content"], "answer": "aeiost"[at % 6]} for at, chat in enumerate(CHATS[:7])
    ]
    edits = {"batch_size=4": f"batch_size={6 // ranks}"}
    keywords = {"ranks": ranks, "settings": settings | {"save_steps": saved}, "edits": edits}
    unbroken = run(recipes.reinforce, "GRPO", records, **keywords)
    answers = {
        tuple(tiny.tokenizer.encode(f"<user>{one['question']}<end><assistant>")): one["answer"]
        for one in records
    }
    generations = [list(chain(*shares)) for shares in zip(*(rank.calls for rank in unbroken), strict=True)]
    assert len(generations) == 4 // settings["num_iterations"]
    for rows in generations:
        assert len(rows) == 6 and rows[::2] == rows[1::2]
        assert all(answers[tuple(ids)] == answer for ids, answer in rows)
    asked = [tuple(ids) for rows in generations for ids, _ in rows[::2]][:7]
    assert len(set(asked)) == len(asked)
    assert unbroken[0].weights != tiny.start.tolist()

    resumed = run(recipes.reinforce, "GRPO", records, resume=saved, **keywords)
    skipped = saved // settings["num_iterations"]
    assert [rank.calls for rank in resumed] == [rank.calls[skipped:] for rank in unbroken]
    if settings["num_iterations"] == 1:
        assert resumed[0].weights == unbroken[0].weights


@pytest.mark.parametrize(
    ("edits", "message"),
    [
        ({"batch_size=args.*": "batch_size=3,"}, "Pass the BatchDataset batch_size=2"),
        ({"True}}": "False}}"}, "takes prompts"),
    ],
)
@pytest.mark.slow
def test_grpo_refuses_another_batch_size_or_task(run, edits, message):
    with pytest.raises(SpecError, match=message):
        run(recipes.reinforce, "GRPO", [{"question": "Hi", "answer": "a"}] * 2, edits=edits)
