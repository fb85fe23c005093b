import pytest

from batchwell import SpecError

MISUSES = [
    ("trainer", {"save_steps=2": "per_device_train_batch_size=4"}, "Leave per_device_train_batch_size out"),
    ("trainer", {"    args,": "    args, data_collator=print,"}, "data_collator can't act"),
    ("trainer", {'layout="pack"': "repeat=True"}, "Pass max_steps"),
    ("trainer", {'layout="pack"': "rank=0, world_size=4"}, "has world_size 4, and the trainer has 1"),
    ("trainer", {r"train_dataset=(.*),": r"train_dataset=torch.utils.data.DataLoader(\1),"}, "itself"),
    ("trainer", {"train_dataset=": "None, "}, "by name"),
    ("trainer", {'"validation",': '"validation", repeat=True,', r"trainer\.train.*": ""}, "never end"),
    ("trainer", {"from batchwell.transformers": "from transformers", "save_steps": "max_steps"}, "batchwell"),
    ("trainer", {r"trainer\.train": "trainer.get_sp_size = lambda: 2\ntrainer.train"}, "Use cp_size"),
    ("trl_sft", {"TrainerMixin, trl.SFTTrainer": "trl.SFTTrainer, TrainerMixin"}, "must come first"),
    ("trl_sft", {"save_steps=2": "packing=True"}, 'layout="pack"'),
    ("trl_dpo", {"save_steps=2": "precompute_ref_log_probs=True"}, "precompute_ref_log_probs can't act"),
    ("lightning", {"datamodule=data": "train_dataloaders=BatchDataset(**spec, batch_size=2)"}, "DataModule"),
    ("lightning", {'"validation",': '"validation", repeat=True,'}, "never end"),
    (
        "accelerate",
        {r"iter\(train\)": "iter(accelerator.prepare(torch.utils.data.DataLoader(train, batch_size=None)))"},
        r"accelerator\.prepare",
    ),
]


@pytest.mark.parametrize(("script", "edits", "remedy"), MISUSES, ids=[f"{s}: {r}" for s, _, r in MISUSES])
def test_a_misuse_is_refused_with_its_remedy(script, edits, remedy, train):
    with pytest.raises(SpecError, match=remedy):
        train(script, edits, ranks=1)
