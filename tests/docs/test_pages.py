"""The README's and the client page's code runs, and the pages agree with the tree."""

import re
import shlex
import shutil
from pathlib import Path

import pytest
import torch
from transformers import AutoModelForCausalLM, LlamaConfig

from batchwell.v1.spec_pb2 import Spec
from tests.support.cli import output
from tests.support.data import ROOT

PAGES = [*ROOT.glob("*.md"), *sorted(ROOT.glob("docs/**/*.md"))]


def blocks(page, language):
    return re.findall(rf"```{language}\n(.*?)```", (ROOT / page).read_text(encoding="utf-8"), re.DOTALL)


@pytest.fixture
def model():
    """With SmolLM2's vocabulary, and far fewer weights."""
    sizes = {"hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 1, "num_attention_heads": 1}
    return AutoModelForCausalLM.from_config(LlamaConfig(vocab_size=49152, **sizes))


@torch.no_grad()
def test_the_readmes_program_runs_on_a_private_server(model, monkeypatch):
    monkeypatch.chdir(ROOT)
    monkeypatch.delenv("BATCHWELL_ADDRESS", raising=False)
    monkeypatch.setattr(AutoModelForCausalLM, "from_pretrained", lambda name, dtype: model)
    [program], names = blocks("README.md", "python"), {}
    exec(program, names)
    assert names["loss"].isfinite()
    assert names["state"]["epoch"] == 1
    assert names["batches"].stats()["delivered"] == 80


def test_the_readmes_preview_writes_its_page(server, tmp_path, monkeypatch):
    shutil.copytree(ROOT / "examples/data", server.data_root / "examples/data", dirs_exist_ok=True)
    monkeypatch.chdir(tmp_path)
    [command] = [block for block in blocks("README.md", "sh") if block.startswith("batchwell")]
    output(*shlex.split(command.replace("\\\n", ""))[1:], env={"BATCHWELL_ADDRESS": server.address})
    assert "chats.jsonl" in Path("preview.html").read_text(encoding="utf-8")


@torch.no_grad()
def test_the_client_pages_programs_run(server, model):
    (server.data_root / "chats").mkdir(exist_ok=True)
    lines = (ROOT / "examples/data/chats.jsonl").read_text().splitlines(keepends=True)
    (server.data_root / "chats/part.jsonl").write_text("".join(lines[:5]))
    names = {"model": model}
    for program in blocks("docs/client.md", "python"):
        exec(program.replace("batches.internal:50051", server.address), names)
    assert names["loss"].isfinite()
    assert (names["state"]["epoch"], names["state"]["step"]) == (2, 1)


def test_the_architecture_pages_record_becomes_its_tensors(server, monkeypatch):
    monkeypatch.setenv("BATCHWELL_ADDRESS", server.address)
    [record], [program] = (blocks("docs/architecture.md", language) for language in ("json", "python"))
    (server.data_root / "qa.jsonl").write_text(record)
    names = {}
    exec(program, names)
    assert names["batch"].info.tokens == 7


@pytest.mark.parametrize("page", ["architecture.md", "design.md"])
def test_the_source_files_that_a_page_names_exist(page):
    named = re.findall(r"`([\w/]+\.py)`", (ROOT / "docs" / page).read_text(encoding="utf-8"))
    folders = {True: ROOT / "client/batchwell", False: ROOT / "server/batchwell_server"}
    assert named
    assert [name for name in named if not (folders[name.startswith("_")] / name).is_file()] == []


def test_the_spec_page_has_every_keyword():
    rows = re.findall(r"^\| (`.*?) \|", (ROOT / "docs/spec.md").read_text().split("\n## ")[1], re.MULTILINE)
    assert set(re.findall(r"\w+", " ".join(rows))) == set(Spec.DESCRIPTOR.fields_by_name)


def test_every_link_leads_somewhere():
    broken = []
    for page in PAGES:
        prose = re.sub(r"```.*?```|`.*?`", "", page.read_text(encoding="utf-8"), flags=re.DOTALL)
        for file, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", prose):
            target = page.parent / file if file else page
            if not target.exists() or (anchor and anchor not in anchors(target)):
                broken.append(f"{page.name}: {file}#{anchor}")
    assert broken == []


def anchors(page):
    headings = re.findall(r"^#+ (.*)", page.read_text(encoding="utf-8"), re.MULTILINE)
    return [re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings]
