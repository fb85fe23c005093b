"""The guides' programs run, and the code that they quote is part of an example that runs."""

import contextlib
import io
import os
import re
import shlex
import shutil
from pathlib import Path

import pytest
import yaml
from transformers import AutoModelForCausalLM, LlamaConfig

from tests.support.cli import output
from tests.support.data import ROOT, SMOL
from tests.support.recipes import RECIPES
from tests.support.training import EXAMPLES, SCRIPTS, run_plainly

RUN_BY_TESTS = ["demo", "from_collator", "train_recipe", *(f"with_{script}" for script in SCRIPTS)]
RUN_BY_TESTS += [
    "with_fsdp_tp",
    "with_context_parallel",
    "with_megatron",
    "torchtitan_loader",
    "with_trl_images",
]


def blocks(page, language):
    return re.findall(rf"(?s)```{language}\n(.*?)```", (ROOT / "docs" / page).read_text(encoding="utf-8"))


@pytest.fixture
def as_in_the_repository(examples_server, tmp_path, monkeypatch):
    shutil.copytree(EXAMPLES / "data", examples_server.data_root / "examples/data", dirs_exist_ok=True)
    shutil.copytree(EXAMPLES / "recipes", tmp_path / "examples/recipes")
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("BATCHWELL_ADDRESS", examples_server.address)


@pytest.fixture
def model():
    """With a vocabulary of 64, since logits for all of SmolLM2's would take a second in each step."""

    def fold_ids(_, args, batch):
        return args, batch | {
            key: batch[key].clamp(max=63) for key in ("input_ids", "labels") if key in batch
        }

    sizes = {"hidden_size": 4, "intermediate_size": 4, "num_hidden_layers": 1, "num_attention_heads": 1}
    model = AutoModelForCausalLM.from_config(LlamaConfig(vocab_size=64, **sizes))
    model.register_forward_pre_hook(fold_ids, with_kwargs=True)
    return model


def test_every_example_is_run_by_a_test():
    assert sorted(path.stem for path in EXAMPLES.glob("*.py")) == sorted(RUN_BY_TESTS)


@pytest.mark.parametrize("page", ["trainers.md", "guides/migrating.md", "guides/preferences.md"])
def test_the_code_of_a_page_is_part_of_an_example(page):
    sources = [(EXAMPLES / f"{name}.py").read_text() for name in RUN_BY_TESTS]
    # test_post_training.py runs the whole programs from the page itself.
    quoted = [block for block in blocks(page, "python") if block not in RECIPES.values()]
    assert quoted
    for block in quoted:
        assert any(block in source for source in sources), block


def run_in(folder, program):
    """What it prints."""
    os.chdir(folder)
    with contextlib.redirect_stdout(io.StringIO()) as printed:
        exec(program, {})
    return printed.getvalue()


@pytest.mark.parametrize("each_reply", [False, pytest.param(True, marks=pytest.mark.slow)])
def test_the_fine_tuning_guide_trains_and_saves_a_model(
    each_reply, as_in_the_repository, launch, tiny, tmp_path
):
    spec, task, mixture = blocks("guides/fine-tuning.md", "yaml")
    assert mixture in (EXAMPLES / "recipes/finetune.yaml").read_text()
    changes = {"tokenizer": str(tiny.folder), "max_length": 256} | (
        yaml.safe_load(task) if each_reply else {}
    )
    Path("chats.yaml").write_text(yaml.safe_dump(yaml.safe_load(spec) | changes))
    [printed] = launch(1, run_in, tmp_path, *blocks("guides/fine-tuning.md", "python"))
    assert float(re.search(r"validation loss (\S+)", printed)[1]) > 1
    assert {"model.safetensors", "tokenizer.json"} <= set(os.listdir("runs/chats"))


def test_the_pretraining_guide_trains_and_resumes(
    as_in_the_repository, examples_server, model, monkeypatch, capsys
):
    page, names = "guides/pretraining.md", {}
    monkeypatch.setattr(AutoModelForCausalLM, "from_config", lambda config: model)
    [recipe], [_, command], [table] = (blocks(page, language) for language in ("yaml", "sh", "text"))
    Path("recipe.yaml").write_text(recipe)
    shown = output(*shlex.split(command)[1:], server=examples_server.address)
    assert " ".join(table.split()) in " ".join(shown.split())
    exec("".join(blocks(page, "python")), names)
    assert list(map(int, re.findall(r"step (\d+): loss", capsys.readouterr().out))) == list(range(40))
    assert names["recipe"] == yaml.safe_load((EXAMPLES / "recipes/pretrain.yaml").read_text())


def test_the_debugging_guide_finds_a_step_and_checks_its_batch(as_in_the_repository, model, capsys):
    exec("".join(blocks("guides/debugging.md", "python")), names := {"model": model})
    assert names["batch"].info.step == 23
    assert "examples/data/web/" in capsys.readouterr().out


def test_the_collator_and_its_replacement_agree(launch):
    assert launch(1, run_plainly, "from_collator", SMOL) == ["All 10 batches are the same.\n"]


def test_the_demo_starts_its_own_server_and_its_loss_falls(launch, tiny):
    [printed] = launch(1, run_plainly, "demo", "--model", tiny.folder, "--steps", 80, private_server=True)
    losses = [float(loss) for loss in re.findall(r"steps .*: loss (\S+)", printed)]
    assert len(losses) == 20 and max(losses[-4:]) < min(losses[:4])
    assert "Before:" in printed and "After:" in printed
