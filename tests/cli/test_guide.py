import json
import re
import shlex
import shutil
from pathlib import Path

from tests.support.cli import output
from tests.support.data import ROOT


def words(text):
    return re.sub(r"[\d.]+ kB", "SIZE", text).split()


def test_the_guides_commands_print_what_it_shows(server, tmp_path, monkeypatch):
    guide = (ROOT / "docs/inspecting.md").read_text(encoding="utf-8")
    shutil.copytree(ROOT / "examples/data", server.data_root / "examples/data", dirs_exist_ok=True)
    monkeypatch.chdir(tmp_path)
    Path("chats.yaml").write_text(re.search("```yaml\n(.*?)```", guide, re.DOTALL)[1])
    commands = re.findall("```sh\nbatchwell ([^`]*)```\n(?:\n```text\n([^`]*)```)?", guide)
    assert len(commands) == guide.count("```sh")
    for command, shown in commands:
        arguments = shlex.split(command.replace("\\\n", "").replace("localhost:50051", server.address))
        out = output(*arguments, env={"BATCHWELL_ADDRESS": server.address, "COLUMNS": "100"})
        if shown:
            assert words(out) == words(shown)
        if "--json" in arguments:
            assert [key for key in json.loads(out) if f"`{key}`" not in guide] == []
    assert Path("preview.html").exists()
