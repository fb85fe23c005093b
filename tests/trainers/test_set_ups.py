"""A trainer, tokenizer, model or seed that does not go with the batches."""

import pytest
import transformers
from tokenizers import ByteLevelBPETokenizer

from batchwell import SpecError
from tests.support.tiny_models import CHATS, QUESTIONS, TEMPLATE
from tests.support.training import VOCAB_SIZE

ONE_STEP = {"num_train_epochs=2": "max_steps=1, logging_steps=1", "print.*": ""}
LIGHTNING_STEP = {"max_epochs=2": "max_steps=1, num_sanity_val_steps=0", "print.*": ""}
ADDED = {'layout="pack"': 'added_tokens=["<tool>"]'}
PAIRS = {"data/chats": "data/preferences", '"sft"': '"preference"', 'layout="pack", ': ""}
MASKED = {'"sft"': '"mlm"', "data/chats": "data/preferences", 'layout="pack"': 'columns={"text": "chosen"}'}


def one_step(script):
    return LIGHTNING_STEP if script == "lightning" else ONE_STEP


@pytest.mark.parametrize(
    ("script", "edits", "remedy"),
    [
        ("trainer", ADDED, "resize_token_embeddings"),
        ("lightning", ADDED, "resize_token_embeddings"),
        ("trainer", PAIRS, "Use TRL's trainer for that task"),
        ("trl_sft", PAIRS, "a task with labels"),
        ("trl_dpo", {"data/preferences": "data/chats", "task = .*": 'task = "sft"'}, 'task="preference"'),
        ("trainer", {'layout="pack"': 'keys="megatron"'}, "Leave out keys"),
        ("trainer", MASKED, 'task="sft" or "causal"'),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_batches_that_the_model_cannot_learn_from_are_refused(script, edits, remedy, train):
    with pytest.raises(SpecError, match=remedy):
        train(script, one_step(script) | edits, ranks=1)


def test_a_subclass_of_a_causal_model_may_learn_another_task(train):
    subclass = {"\nargs = ": '\nmodel.__class__ = type("BothWays", (type(model),), {})\nargs = '}
    [run] = train("trainer", ONE_STEP | MASKED | subclass, ranks=1)
    assert len(run.steps) == 1


def test_a_trainer_with_another_tokenizer_of_the_same_size_is_refused(train, tiny, tmp_path):
    engine = ByteLevelBPETokenizer()
    specials = tiny.tokenizer.convert_ids_to_tokens(range(5))
    engine.train_from_iterator(QUESTIONS, vocab_size=VOCAB_SIZE, special_tokens=specials, show_progress=False)
    other = transformers.PreTrainedTokenizerFast(
        tokenizer_object=engine._tokenizer, pad_token="<pad>", eos_token="<end>", chat_template=TEMPLATE
    )
    other.save_pretrained(tmp_path / "other")
    assert len(other) == len(tiny.tokenizer)
    with pytest.raises(SpecError, match="Pass both the model's own tokenizer"):
        train("trl_sft", ONE_STEP | {'"tokenizer": name': f'"tokenizer": "{tmp_path / "other"}"'}, ranks=1)


def test_a_checkpoint_holds_the_template_and_the_tokens_that_were_trained_on(train, tmp_path):
    template = TEMPLATE.replace("{{ message.content }}", "<tool>{{ message.content }}")
    edits = ONE_STEP | {
        '"task": "sft"': f'"task": { ({"sft": {"chat_template": template}}) }, "added_tokens": ["<tool>"]',
        r"trainer\.train\(": rf"trainer.model.resize_token_embeddings({VOCAB_SIZE + 1})\n\g<0>",
    }
    train("trl_sft", edits, ranks=1, output="run")
    saved = transformers.AutoTokenizer.from_pretrained(tmp_path / "run/checkpoint-1")
    assert saved.chat_template == template
    assert saved.encode("<tool>") == [VOCAB_SIZE]


@pytest.mark.parametrize(
    ("script", "edits", "setting"),
    [
        ("trainer", {"save_steps=2": "seed=7"}, "The trainer's seed"),
        ("trainer", {"save_steps=2": "data_seed=7"}, "data_seed"),
        (
            "lightning",
            {"trainer = ": "lightning.seed_everything(7)\ntrainer = "},
            "The seed of seed_everything",
        ),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_seed_that_does_not_change_the_order_is_warned_of(script, edits, setting, train):
    [run] = train(script, one_step(script) | edits, ranks=1)
    [warning] = run.warnings
    assert warning.startswith(f"{setting} is 7") and "pass it seed=7" in warning


def test_compute_loss_gets_the_info(train, tiny):
    compute_loss = """    def compute_loss(self, model, inputs, *positional, **keywords):
        spans.append(inputs.info.spans)
        assert [inputs["input_ids"][row, end - 1] for row, _, end in spans[-1]] == [1] * len(spans[-1])
        return super().compute_loss(model, inputs, *positional, **keywords)

spans = []"""
    edits = {
        "    pass": compute_loss,
        "save_steps=2": "seed=7",
        'layout="pack"': 'layout="pack", seed=7',
        "print.*": "report = sum(map(len, spans))",
    }
    [run] = train("trl_sft", ONE_STEP | edits, ranks=1)
    assert run.report == len(tiny.asked(run.steps[0].rows)) > 4
    assert not run.warnings, "The dataset has the trainer's seed."


def test_num_tokens_counts_no_padding(train, tiny):
    runs = train("trl_sft", ONE_STEP | {"print.*": "report = trainer.state.log_history[0]['num_tokens']"})
    [numbers] = tiny.by_step(runs)
    texts = [tiny.tokenizer.apply_chat_template(CHATS[number], tokenize=False) for number in numbers]
    assert runs[0].report == sum(len(tiny.tokenizer.encode(text)) for text in texts)


def test_a_count_before_lightning_starts_under_slurm_does_not_fix_the_rank(train, tiny):
    """srun sets no RANK, and Lightning makes its process group only inside `fit`."""
    as_under_srun = """
rank = os.environ.pop("RANK")
del os.environ["WORLD_SIZE"], os.environ["LOCAL_RANK"]
os.environ.update(SLURM_PROCID=rank, SLURM_LOCALID=rank, SLURM_NODEID="0", SLURM_JOB_NAME="train")
os.environ.update(SLURM_NTASKS="2", SLURM_NTASKS_PER_NODE="2", SLURM_STEP_NUM_TASKS="2", SLURM_JOB_ID="1")
trainer = """
    edits = {
        "\ntrainer = ": as_under_srun,
        "max_epochs=2": "max_epochs=1, limit_val_batches=0",
        'train=(BatchDataset.*), layout="pack", batch_size=2.,': r"train=(dataset := \1, batch_size=9)),",
        r"trainer\.fit": "report = dataset.count()\ntrainer.fit",
        "print.*": "",
    }
    runs = train("lightning", edits)
    seen = [number for step in tiny.by_step(runs) for number in step]
    assert len(seen) == len(set(seen)) == 72
    assert [run.report for run in runs] == [72 // (2 * 9)] * 2
