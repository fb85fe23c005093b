"""`kto`: answers that are each good or bad on their own, as TRL's KTO trainer tokenizes them."""

from collections.abc import Mapping, Set
from dataclasses import replace
from typing import Any

import numpy as np

from batchwell.errors import SpecError
from batchwell.v1.run_pb2 import Tensor
from batchwell_server.core.arrays import Array, Ints, starts_of, weave
from batchwell_server.core.counts import Counts
from batchwell_server.core.examples import Examples
from batchwell_server.core.tokens import Tokens, concatenate, id_type, join, shared_start
from batchwell_server.sources.chunk import Chunk, Shape
from batchwell_server.sources.faults import quoted
from batchwell_server.tasks import overlong
from batchwell_server.tasks.completions import CompletionOptions, Completions, train_after
from batchwell_server.tasks.conversations import CONTEXT_ROLES, TEMPLATE_ROLES
from batchwell_server.tasks.labels import TooFewLabelsError, canonical
from batchwell_server.tasks.numbers import number_tensor, read_numbers
from batchwell_server.tasks.task import Observation
from batchwell_server.tensors.encodings import integers, tensor
from batchwell_server.tensors.frame import Frame
from batchwell_server.tensors.grid import Grid
from batchwell_server.tokenizer.tokenizer import Tokenizer

_BOOLEAN_LABELS = {"true": True, "1": True, "yes": True, "false": False, "0": False, "no": False}


class KtoOptions(CompletionOptions, frozen=True):
    # Whether batches have the mismatched rows from which the loss estimates the KL divergence.
    kl: bool = True
    # Whether the data may have only good or only bad answers.
    one_class: bool = False


class Kto(Completions[KtoOptions]):
    """An example is a prompt and one answer. A preference pair gives two, each with its own prompt length.

    `values["rest"]` holds the tokens that were cut off the answer. The KL rows need them, since they put the
    answer after another row's prompt, which may be shorter.
    """

    shapes = (
        Shape(("prompt", "response", "label"), CONTEXT_ROLES, (*TEMPLATE_ROLES, "ref_logps")),
        Shape(("messages", "label"), CONTEXT_ROLES, (*TEMPLATE_ROLES, "ref_logps")),
        Shape(("prompt", "chosen", "rejected"), CONTEXT_ROLES, TEMPLATE_ROLES),
        Shape(("chosen", "rejected"), CONTEXT_ROLES, TEMPLATE_ROLES),
    )
    overlong_choices = ("truncate", "drop")
    why_not_packed = "trainers find an answer's label by its row"
    avoids_filler = True

    def configure(self) -> None:
        super().configure()
        if self.options.kl and self.spec.batch_size < 2:
            raise SpecError(
                "kto gives each prompt the answer of another row of its batch, for its KL term. "
                'Pass a batch_size of at least 2, or for a loss without that term the option {"kl": False}.'
            )
        if self.padding_side == "left" or self.spec.dense_mask or self.spec.position_offset is not None:
            raise SpecError(
                "kto's trainers take rows that are padded on the right, with a 2D mask and no positions. "
                "Leave out padding_side, dense_mask and position_offset."
            )
        self.scans = not self.options.one_class

    def observe(self, chunk: Chunk) -> set[Observation]:
        labels = set(map(_read_label, chunk.columns["label"])) if "label" in chunk.columns else {True, False}
        return {("verdict", str(label).lower()) for label in labels - {None}}

    def settle(self, seen: Mapping[str, Set[Observation]], complete: bool) -> dict[str, Any] | None:
        labels = {label for found in seen.values() for _, label in found}
        if complete and len(labels) == 1:
            files = ", ".join([path for source in self.spec.sources for path in source.data][:5])
            raise TooFewLabelsError(
                f"Every label in {files} is {labels.pop()}, and KTO learns from good and bad answers. "
                'Check that columns names the right one, or pass the option {"one_class": True}.'
            )
        return {} if complete or len(labels) == 2 else None

    def encode(self, chunk: Chunk, tokenizer: Tokenizer) -> Examples:
        if "label" in chunk.columns:
            chunk = _labelled_answers(chunk)
            kept, prompts, (rows,) = self.encode_answers(chunk, tokenizer, ("response",))
            labels = np.array([chunk.columns["label"][index] for index in kept], np.uint8)
        else:
            kept, prompts, answers = self.encode_answers(chunk, tokenizer, ("chosen", "rejected"))
            each = np.arange(len(kept))
            rows = concatenate(answers).take(weave(each, each + len(kept)))
            kept, prompts = np.repeat(kept, 2).tolist(), prompts.take(each.repeat(2))
            labels = np.tile(np.array([1, 0], np.uint8), len(each))
        shared = shared_start(prompts, rows)
        values: dict[str, Array] = {
            "label": labels,
            "prompt": shared.astype(np.uint32),
            **read_numbers(chunk, "ref_logps", kept),
        }
        return Examples((train_after(rows, shared),), chunk.records[kept], values=values)

    def fit(self, examples: Examples, counts: Counts) -> Examples:
        fitted = super().fit(examples, counts)
        if fitted is examples or self.overlong == "drop":
            return fitted
        overlong.count_lost_stops(examples, fitted, counts)
        tokens, limit = examples.tokens, self.spec.max_length
        cut = np.flatnonzero(tokens.lengths > limit)
        rests = tokens.take(cut).narrow(limit, np.minimum(tokens.lengths[cut] - limit, limit))
        # Each token is stored as its id, with the top bit set if it is trained.
        packed = (rests.flat("ids") | rests.flat("trained").astype(np.uint32) << 31).astype("<u4")
        stored = np.full(len(examples), b"", object)
        stored[cut] = [one.tobytes() for one in np.split(packed, starts_of(rests.lengths)[1:])]
        return fitted.with_values(rest=stored)

    def tensors(self, frame: Frame) -> dict[str, Tensor]:
        tensors = _row_tensors(frame.grid())
        if self.options.kl:
            mismatched = _row_tensors(Grid(self._mismatched(frame), frame.batch_rows, frame.padding))
            tensors |= {f"KL_{key}": one for key, one in mismatched.items()}
        label = tensor("bool", frame.batch_rows, integers=integers(frame.examples.values["label"]))
        return tensors | number_tensor(frame, "ref_logps") | {"label": label}

    def _mismatched(self, frame: Frame) -> Tokens:
        """Each row's prompt with the answer of the row before it. The first row gets the last's answer."""
        rows, values = frame.examples.tokens, frame.examples.values
        prompts: Ints = values["prompt"].astype(np.int64)
        before = np.arange(len(rows)) - 1
        before[starts_of(frame.batch_rows)] += frame.batch_rows
        pieces = [rows.narrow(0, prompts), rows.narrow(prompts, rows.lengths - prompts).take(before)]
        if "rest" in values:
            packed = np.frombuffer(b"".join(values["rest"]), "<u4")
            ids = (packed & 0x7FFFFFFF).astype(id_type(self.vocabulary.size))
            lengths = np.fromiter(map(len, values["rest"]), np.int64) // 4
            pieces.append(Tokens.of(lengths, ids=ids, trained=packed >> 31 > 0).take(before))
        return overlong.truncate(join(*pieces), self.spec.max_length)


def _row_tensors(grid: Grid) -> dict[str, Tensor]:
    return {
        "input_ids": grid.ids(),
        "attention_mask": grid.attention_mask(),
        "completion_mask": grid.trained_mask(),
    }


def _read_label(label: str | list[str]) -> bool | None:
    return _BOOLEAN_LABELS.get(canonical(label).lower()) if isinstance(label, str) else None


def _labelled_answers(chunk: Chunk) -> Chunk:
    """The records with a true or false label, as a prompt, a response and a bool.

    In a conversation, the label refers to the last message.
    """
    columns = {**chunk.columns, "label": list(map(_read_label, chunk.columns["label"]))}
    chats = columns.get("messages")
    if chats:
        columns |= {"prompt": [one[:-1] for one in chats], "response": [one[-1:] for one in chats]}
    kept = []
    for index, label in enumerate(columns["label"]):
        if label is None:
            cause = f"its label {quoted([chunk.columns['label'][index]])} is neither true nor false"
            chunk.reject(index, "unknown_label", cause)
        elif chats and chats[index][-1]["role"] != "assistant":
            chunk.reject(index, "no_messages", "its last message is no reply, so there is no answer to judge")
        else:
            kept.append(index)
    columns.pop("messages", None)
    names = dict.fromkeys(("prompt", "response"), chunk.names.get("messages", "")) | dict(chunk.names)
    columns = {role: [values[index] for index in kept] for role, values in columns.items()}
    return replace(chunk, columns=columns, names=names, records=chunk.records[kept])
