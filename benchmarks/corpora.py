"""The files that are measured on."""

import itertools
import json
from dataclasses import dataclass
from pathlib import Path
from typing import Any

MAX_LENGTH = 2048
BATCH_SIZE = 8

_SHAPE = {"max_length": MAX_LENGTH, "batch_size": BATCH_SIZE}
TEXT: dict[str, Any] = {"tokenizer": "openai-community/gpt2", "task": "causal", "layout": "concat", **_SHAPE}
CHATS: dict[str, Any] = {"tokenizer": "HuggingFaceTB/SmolLM2-135M-Instruct", "task": "sft", **_SHAPE}
MLM: dict[str, Any] = {
    "tokenizer": "google-bert/bert-base-uncased",
    "task": "mlm",
    **_SHAPE,
    "max_length": 512,
}


@dataclass(frozen=True)
class Corpora:
    # JSONL with a "text" column, and with a "messages" column.
    text: Path
    chats: Path
    scratch: Path

    def repeated(self, path: Path, size: int) -> Path:
        """Copies of a file, to at least `size` bytes. Its words recur, which flatters a tokenizer."""
        target = self.scratch / f"{path.stem}-{size}.jsonl"
        if not target.exists():
            content = path.read_bytes().rstrip(b"\n") + b"\n"
            with target.open("wb") as file:
                file.writelines(itertools.repeat(content, -(-size // len(content))))
        return target

    def scattered(self, path: Path, files: int, lines: int) -> Path:
        """A folder of files that take the lines of `path` in turn."""
        folder = self.scratch / f"{path.stem}-in-{files}"
        folder.mkdir(exist_ok=True)
        endless = itertools.cycle(line + b"\n" for line in path.read_bytes().splitlines())
        for index in range(files):
            (folder / f"{index:05}.jsonl").write_bytes(b"".join(itertools.islice(endless, lines)))
        return folder

    def warm_up(self) -> Path:
        """Enough chunks for every worker to load its tokenizer, with no word that a corpus could reuse."""
        target = self.scratch / "warm-up.jsonl"
        if not target.exists():
            words = "zq " * 300
            turns = [{"role": role, "content": words} for role in ("user", "assistant")]
            target.write_text((json.dumps({"text": words, "messages": turns}) + "\n") * 2000)
        return target
