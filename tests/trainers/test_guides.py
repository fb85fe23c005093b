import re

import pytest

from tests.support.data import SMOL
from tests.support.training import EXAMPLES, SCRIPTS, run_plainly

RUN_BY_TESTS = ["demo", "from_collator", "train_recipe", *(f"with_{script}" for script in SCRIPTS)]
RUN_BY_TESTS += ["with_fsdp_tp", "with_context_parallel", "with_megatron", "torchtitan_loader"]
RUN_BY_TESTS += ["with_trl_images"]


def test_every_example_is_run_by_a_test():
    assert sorted(path.stem for path in EXAMPLES.glob("*.py")) == sorted(RUN_BY_TESTS)


@pytest.mark.parametrize("guide", ["trainers.md", "migrating.md"])
def test_the_code_of_a_guide_is_part_of_an_example(guide):
    sources = [(EXAMPLES / f"{name}.py").read_text() for name in RUN_BY_TESTS]
    # test_post_training.py runs that section's code from the page itself.
    page = re.sub(
        r"(?s)\n## Post-training\n.*?(?=\n## |\Z)", "", (EXAMPLES.parent / "docs" / guide).read_text()
    )
    blocks = re.findall(r"```python\n(.*?)```", page, re.DOTALL)
    assert blocks
    for block in blocks:
        assert any(block in source for source in sources), block


def test_the_collator_and_its_replacement_agree(launch):
    assert launch(1, run_plainly, "from_collator", SMOL) == ["All 10 batches are the same.\n"]


def test_the_demo_starts_its_own_server_and_its_loss_falls(launch, tiny):
    [printed] = launch(1, run_plainly, "demo", "--model", tiny.folder, "--steps", 80, private_server=True)
    losses = [float(loss) for loss in re.findall(r"steps .*: loss (\S+)", printed)]
    assert len(losses) == 20 and max(losses[-4:]) < min(losses[:4])
    assert "Before:" in printed and "After:" in printed
