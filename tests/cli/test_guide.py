"""The manual's `preview`, `stats` and `warm` commands run, and print what it shows."""

import json
import re
import shlex
import shutil
from pathlib import Path

import pytest

from tests.support.cli import output
from tests.support.data import ROOT


def words(text):
    return re.sub(r"[\d.]+ kB", "SIZE", text).split()


@pytest.mark.parametrize(
    "name", ["inspecting.md", "guides/fine-tuning.md", "guides/preferences.md", "guides/debugging.md"]
)
def test_a_pages_commands_print_what_it_shows(name, server, tmp_path, monkeypatch):
    page = (ROOT / "docs" / name).read_text(encoding="utf-8")
    shutil.copytree(ROOT / "examples/data", server.data_root / "examples/data", dirs_exist_ok=True)
    shutil.copytree(ROOT / "examples/recipes", tmp_path / "examples/recipes")
    monkeypatch.chdir(tmp_path)
    if spec := re.search("(?s)```yaml\n(.*?)```", page):
        Path("chats.yaml").write_text(spec[1])
    commands = re.findall("```sh\nbatchwell ([^`]*)```\n(?:\n```text\n([^`]*)```)?", page)
    assert 0 < len(commands) == len(re.findall("(?m)^batchwell (preview|stats|warm) ", page))
    for command, shown in commands:
        arguments = shlex.split(command.replace("\\\n", "").replace("localhost:50051", server.address))
        out = output(*arguments, env={"BATCHWELL_ADDRESS": server.address, "COLUMNS": "100"})
        if shown:
            assert words(out) == words(shown)
        if "--json" in arguments:
            assert [key for key in json.loads(out) if f"`{key}`" not in page] == []
        if "--html" in arguments:
            assert Path("preview.html").exists()
