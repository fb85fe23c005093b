"""The main job as a program of its own, for tests of how batchwell is installed and started."""

import json
import subprocess
import time
from contextlib import contextmanager

from tests.support.data import SMOL, reference, write_jsonl

CHATS = [
    [{"role": "user", "content": f"Count to {last}."}, {"role": "assistant", "content": str([*range(last)])}]
    for last in range(7)
]
PROGRAM = f"""
import json, sys
from batchwell import BatchDataset

batches = BatchDataset(
    data="chats.jsonl", tokenizer="{SMOL}", task="sft", max_length=128, batch_size=2, shuffle=False
)
rows = [ids[mask == 1].tolist() for b in batches for ids, mask in zip(b["input_ids"], b["attention_mask"])]
print(json.dumps(rows))
"""


def write_chats(folder):
    write_jsonl(folder / "chats.jsonl", [{"messages": chat} for chat in CHATS])


def expected_output():
    return json.dumps(reference(SMOL).apply_chat_template(CHATS)["input_ids"])


def output_of(*command, **options):
    """The last line that the command prints. It must succeed."""
    done = subprocess.run(command, capture_output=True, text=True, timeout=200, **options)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout.strip().rpartition("\n")[2]


@contextmanager
def running(command, check, **options):
    """A service, from when its health check first succeeds."""
    with subprocess.Popen(command, **options) as process:
        try:
            deadline = time.monotonic() + 60
            while subprocess.run(check, capture_output=True, **options).returncode:
                assert process.poll() is None and time.monotonic() < deadline, f"{command} is not healthy"
                time.sleep(0.2)
            yield process
        finally:
            process.terminate()
