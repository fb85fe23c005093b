"""Very large input, under a memory cap: `make memory`. Linux only.

Each case runs at two sizes, a factor of ten apart, with a new server and a new trainer. It fails if a process
passes its cap, or if memory or processor time grows clearly faster than the input.
"""

import argparse
import logging
import multiprocessing
import random
import resource
import sys
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from pathlib import Path

import psutil

from tests.support.data import write_jsonl
from tests.support.servers import Server

# On top of what each process has when the case starts.
CAP_BYTES = 1 << 30
# Ten times the input may cost so many times as much. Below the floors, a figure is mostly noise.
MAX_GROWTH, FLOOR_BYTES, FLOOR_SECONDS = 13, 16 << 20, 0.5

CHAT = {
    "tokenizer": "HuggingFaceTB/SmolLM2-135M-Instruct",
    "task": "sft",
    "max_length": 2048,
    "batch_size": 1,
}
TEXT = {"tokenizer": "openai-community/gpt2", "task": "causal", "layout": "concat"}
WORDS = [
    "the",
    "a",
    "river",
    "stone",
    "light",
    "quickly",
    "under",
    "seven",
    "walks",
    "green",
    "of",
    "music",
    "12",
    "and,",
    "it.",
    "why?",
]
# The fast engine leaves a text with the last of these to `tokenizers`.
OTHER_WORDS = [*WORDS, "déjà", "猫", "\u180e"]


def reply(scale, words=WORDS):
    content = " ".join(random.Random(0).choices(words, k=scale * 1_040_000))
    return [{"role": "user", "content": "Go on."}, {"role": "assistant", "content": content}]


def one_word(scale):
    return [{"role": "user", "content": "Go on."}, {"role": "assistant", "content": "x" * scale * 5_000_000}]


def chat(scale, words=WORDS, **fields):
    """`fields` go on each reply, with its number. The template prints none of them."""
    rng = random.Random(0)
    return [
        {
            "role": "assistant" if turn % 2 else "user",
            "content": f"{turn} {' '.join(rng.choices(words, k=20))}",
        }
        | {name: f"{value} {turn}" for name, value in fields.items() if turn % 2}
        for turn in range(scale * 5000)
    ]


def one_conversation(make, options, folder, scale):
    data = write_jsonl(folder / "case.jsonl", [{"messages": make(scale)}])
    return CHAT | {"data": data, "task": {"sft": options}}, Path(data).stat().st_size


def large_batches(folder, scale):
    """The trainer takes a few batches slowly, and then pauses while the thread fills its queue."""
    data = write_jsonl(folder / "case.jsonl", [{"text": one["content"]} for one in chat(10)])
    spec = TEXT | {"data": data, "repeat": True, "max_length": 8192, "batch_size": 26 * scale}
    return spec, spec["max_length"] * spec["batch_size"] * 24


def dense_mask(folder, scale):
    data = write_jsonl(folder / "case.jsonl", [{"text": one["content"]} for one in chat(2)])
    length = 131_072 * scale
    return TEXT | {
        "data": data,
        "max_length": length,
        "batch_size": 1,
        "dense_mask": "float32",
    }, 4 * length**2


CASES = {
    "reply": partial(one_conversation, reply, {}),
    "reply-other-scripts": partial(one_conversation, partial(reply, words=OTHER_WORDS), {}),
    "reply-one-word": partial(one_conversation, one_word, {}),
    "chat": partial(one_conversation, chat, {}),
    "chat-accents": partial(one_conversation, partial(chat, words=[*WORDS, "déjà"]), {}),
    "chat-other-scripts": partial(one_conversation, partial(chat, words=OTHER_WORDS), {}),
    "chat-train-on-all": partial(one_conversation, chat, {"train_on": "all"}),
    "chat-unprinted-fields": partial(one_conversation, partial(chat, reasoning_content="Hm", name="Bot"), {}),
    "prefetch": large_batches,
    "dense-mask": dense_mask,
}
REFUSED = {"dense-mask": "attention mask"}


class Meter:
    """Caps some processes, and tells what they use from now on."""

    def __init__(self, processes):
        self._processes = processes
        for process in processes:
            cap = process.memory_info().data + CAP_BYTES
            process.rlimit(resource.RLIMIT_DATA, (cap, cap))
            Path(f"/proc/{process.pid}/clear_refs").write_text("5")  # Forget the peak so far.
        self._start = self._totals()

    def used(self):
        """The sum of their peaks in bytes, and their processor seconds."""
        return [now - before for now, before in zip(self._totals(), self._start, strict=True)]

    def _totals(self):
        statuses = (Path(f"/proc/{process.pid}/status").read_text() for process in self._processes)
        peak = sum(int(status.partition("VmHWM:")[2].split()[0]) << 10 for status in statuses)
        return peak, sum(sum(process.cpu_times()[:2]) for process in self._processes)


def train(address, server_pid, spec, warm_up):
    """In a process of its own. Gives the server's bytes, the trainer's, all seconds, and any refusal."""
    from batchwell import BatchDataset
    from batchwell.errors import SpecError

    logging.getLogger("batchwell").setLevel(logging.ERROR)
    list(BatchDataset(address, **{name: spec[name] for name in CHAT} | warm_up))
    front = psutil.Process(server_pid)
    server, trainer, refusal = Meter([front, *front.children()]), Meter([psutil.Process()]), ""
    try:
        batches = iter(BatchDataset(address, **spec, timeout=600))
        for _ in zip(range(4), batches, strict=False):
            time.sleep(0.1)
        seconds = -1
        while seconds + 0.05 < (seconds := server.used()[1]):
            time.sleep(2)
    except SpecError as error:
        refusal = str(error)
    (server_bytes, server_seconds), (trainer_bytes, trainer_seconds) = server.used(), trainer.used()
    return server_bytes, trainer_bytes, server_seconds + trainer_seconds, refusal


def run(name, scale):
    with (
        tempfile.TemporaryDirectory() as scratch,
        Server("--workers", 1, data_root=scratch) as server,
        ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as trainer,
    ):
        spec, size = CASES[name](Path(scratch), scale)
        # Both engines are loaded before anything is measured.
        small = [
            {"messages": chat(1, words)[:2] * 9, "text": " ".join(words)} for words in (WORDS, OTHER_WORDS)
        ]
        warm_up = {
            "data": write_jsonl(Path(scratch, "small.jsonl"), small),
            "max_length": 2048,
            "batch_size": 1,
        }
        *used, refusal = trainer.submit(train, server.address, server.process.pid, spec, warm_up).result()
    assert REFUSED[name] in refusal if name in REFUSED else not refusal, refusal or "It was not refused."
    cells = [name, *(f"{amount / 1e6:,.0f}" for amount in (size, *used[:2])), f"{used[2]:.1f}"]
    print(f"| {' | '.join(cells)} | {'refused' if refusal else 'served'} |", flush=True)
    return used


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("only", nargs="*", help=f"Some of: {', '.join(CASES)}.")
    failures = []
    print(
        "| case | input or batch, MB | server, MB | trainer, MB | CPU seconds | outcome |\n"
        + "|---" * 6
        + "|"
    )
    for name in parser.parse_args().only or CASES:
        try:
            small, large = run(name, 1), run(name, 10)
        except Exception as error:
            failures.append(f"{name}: {error!r:.300}")
            continue
        floors = (FLOOR_BYTES, FLOOR_BYTES, FLOOR_SECONDS)
        if any(b > MAX_GROWTH * max(a, floor) for a, b, floor in zip(small, large, floors, strict=True)):
            failures.append(f"{name}: it grows faster than its input.")
    sys.exit("\n".join(failures) or None)


if __name__ == "__main__":
    main()
