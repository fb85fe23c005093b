"""A first epoch with the tokenizers and chats that take most work, beside `datasets` streaming."""

import itertools
import json
import multiprocessing
import statistics
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from importlib.resources import files
from pathlib import Path
from typing import Any

from batchwell import BatchDataset
from batchwell_server.service.settings import usable_cores
from benchmarks.cluster import count_tokens, started
from benchmarks.corpora import CHATS, TEXT, Corpora

Figures = Iterator[tuple[str, str]]
Record = dict[str, Any]

_TOOL_CHATS = 8000
_THINKING = ["<think>", "</think>"]
_TOOL_TOKENS = ["<tool_call>", "</tool_call>", "<tool_response>", "</tool_response>"]
# By template: the tokens that its model has and SmolLM2's tokenizer lacks.
_ADDED_TOKENS = {
    "qwen3": [*_THINKING, *_TOOL_TOKENS],
    "glm4moe": [*_THINKING, *_TOOL_TOKENS, "<|system|>", "<|user|>", "<|assistant|>", "<|observation|>"],
}


def bert_text(corpora: Corpora, rounds: int) -> Figures:
    spec = TEXT | {"tokenizer": "google-bert/bert-base-uncased", "task": "mlm", "layout": "pack"}
    for peer, does in (("text", "masks nothing"), ("masked_text", "masks too")):
        yield (
            f"BERT's mlm, cold, beside a peer that {does}",
            _compare(corpora, corpora.text, spec, peer, rounds),
        )


def t5_text(corpora: Corpora, rounds: int) -> Figures:
    spec = TEXT | {"tokenizer": "google-t5/t5-small"}
    yield "text with T5's tokenizer, cold", _compare(corpora, corpora.text, spec, "text", rounds)


def tool_chats(corpora: Corpora, rounds: int) -> Figures:
    if (corpora.chats.parent.parent / "as-published").is_dir():
        path = _write(corpora, "tools", _tool_chats(corpora))
        yield "chats with tools, cold", _compare(corpora, path, _chats("qwen3"), "chats", rounds, "qwen3")


def reasoning_chats(corpora: Corpora, rounds: int) -> Figures:
    path = _write(corpora, "reasoning", map(_with_reasoning, _read(corpora.chats)))
    yield "chats with reasoning, cold", _compare(corpora, path, _chats("qwen3"), "chats", rounds, "qwen3")


def glm_chats(corpora: Corpora, rounds: int) -> Figures:
    figure = _compare(corpora, corpora.chats, _chats("glm4moe"), "chats", rounds, "glm4moe")
    yield "chats in a template with no stop token, cold", figure


CASES = (bert_text, t5_text, tool_chats, reasoning_chats, glm_chats)


def template(name: str) -> str:
    return (files("trl") / "chat_templates" / f"{name}.jinja").read_text()


def _chats(name: str) -> Record:
    return CHATS | {"task": {"sft": {"chat_template": template(name)}}, "added_tokens": _ADDED_TOKENS[name]}


def _compare(corpora: Corpora, path: Path, spec: Record, peer: str, rounds: int, *more: str) -> str:
    """The sides take turns. The peer keeps the number of workers that was better in the first round."""
    ours: list[float] = []
    theirs: list[float] = []
    ways = [0, usable_cores()]
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as peer_process:
        for _ in range(rounds):
            with started(corpora, spec) as server:
                ours.append(_rate(partial(count_tokens, BatchDataset(server.address, data=path, **spec))))
            arguments = (peer, path, corpora.scratch, spec, more)
            rate, workers = max(
                (peer_process.submit(_peer_rate, way, *arguments).result(), way) for way in ways
            )
            theirs.append(rate)
            ways = [workers]
    ratios = [own / other for own, other in zip(ours, theirs, strict=True)]
    return (
        f"{statistics.median(ours) / 1e6:.2f} million tokens a second, "
        f"the peer {statistics.median(theirs) / 1e6:.2f} with {workers} workers: "
        f"{statistics.median(ratios):.1f}x ({min(ratios):.1f} to {max(ratios):.1f})"
    )


def _peer_rate(
    workers: int, name: str, path: Path, scratch: Path, spec: Record, more: tuple[str, ...]
) -> float:
    from benchmarks import hard_cases_peers

    # A spawned process would spawn its DataLoader workers too, which is not the default on Linux.
    multiprocessing.set_start_method("fork", force=True)
    return _rate(getattr(hard_cases_peers, name)(path, scratch, workers, spec, *more))


def _rate(one_pass: Callable[[], int]) -> float:
    start = time.perf_counter()
    return one_pass() / (time.perf_counter() - start)


def _tool_chats(corpora: Corpora) -> Iterator[Record]:
    """Published chats with tools, in turn. Each copy has new prose of the same lengths for its messages."""
    folder = corpora.chats.parent.parent / "as-published"
    glaive = json.loads((folder / "llamafactory_glaive_toolcall_en_demo.json").read_text())
    chats = [_from_sharegpt(chat) for chat in glaive if json.loads(chat["tools"] or "[]")]
    chats += _read(folder / "foundry_stock_toolcall.jsonl")
    prose = itertools.chain.from_iterable(record["text"] for record in itertools.cycle(_read(corpora.text)))

    def reworded(message: Record) -> Record:
        if message["role"] not in ("user", "assistant") or not message.get("content"):
            return message
        return message | {"content": "".join(itertools.islice(prose, len(message["content"]))).strip() or "."}

    for chat in itertools.islice(itertools.cycle(chats), _TOOL_CHATS):
        # As a string, or Arrow would give the peer each tool with the parameters of all others.
        yield {"messages": list(map(reworded, chat["messages"])), "tools": json.dumps(chat["tools"])}


def _from_sharegpt(chat: Record) -> Record:
    roles = {"human": "user", "gpt": "assistant", "observation": "tool"}
    messages: list[Record] = []
    for turn in chat["conversations"]:
        if turn["from"] in roles:
            messages.append({"role": roles[turn["from"]], "content": turn["value"]})
        else:
            call = json.loads(turn["value"])
            function = {"name": call["name"], "arguments": json.dumps(call["arguments"])}
            messages.append({"role": "assistant", "tool_calls": [{"type": "function", "function": function}]})
    tools = [{"type": "function", "function": tool} for tool in json.loads(chat["tools"])]
    return {"messages": messages, "tools": tools}


def _with_reasoning(chat: Record) -> Record:
    """All but the last line of the last reply becomes its reasoning, inline as most datasets have it."""
    *earlier, reply = chat["messages"]
    steps, _, answer = reply["content"].strip().rpartition("\n")
    return {"messages": [*earlier, reply | {"content": f"<think>\n{steps}\n</think>\n\n{answer}"}]}


def _read(path: Path) -> list[Record]:
    return list(map(json.loads, path.read_bytes().splitlines()))


def _write(corpora: Corpora, name: str, records: Iterator[Record]) -> Path:
    path = corpora.scratch / f"{name}.jsonl"
    path.write_text("".join(json.dumps(record) + "\n" for record in records))
    return path
