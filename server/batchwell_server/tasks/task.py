"""What a task is: how records become examples, and how rows become tensors."""

from abc import ABC, abstractmethod
from collections.abc import Mapping, Set
from typing import Any, ClassVar, Generic, TypeVar, get_args

import msgspec

from batchwell.errors import SpecError
from batchwell.v1.run_pb2 import Tensor
from batchwell_server.core.arrays import Bools, Ints
from batchwell_server.core.counts import Counts
from batchwell_server.core.examples import Examples
from batchwell_server.core.spec import Spec, check_choice, check_range
from batchwell_server.sources.chunk import Chunk, Shape
from batchwell_server.tasks import overlong
from batchwell_server.tasks.images import ImageExamples
from batchwell_server.tensors.frame import Frame
from batchwell_server.tensors.packed import segment_borders
from batchwell_server.tokenizer.tokenizer import Tokenizer
from batchwell_server.tokenizer.vocabulary import Vocabulary


class Options(msgspec.Struct, frozen=True, kw_only=True, omit_defaults=True):
    """The base of a task's options. Defaults stay out of the fingerprint, so new options break no state."""


OptionsT = TypeVar("OptionsT", bound=Options)

# Something that a task has seen in the data, as a kind and a value, such as ("name", "positive").
Observation = tuple[str, str]


class Task(ABC, Generic[OptionsT]):
    """A subclass names its options as `Task[MyOptions]`. The defaults here are those of a decoder.

    The methods are listed in the order in which data passes through them, and all are pure. `observe`,
    `check` and `encode` run in a worker. The methods after `encode` run in the main process on whole windows
    or packets, so they must not loop over tokens or examples.
    """

    # The record shapes that the task can read, in order of preference. A subclass may set it in `configure`.
    shapes: tuple[Shape, ...]
    # The allowed values of `overlong`, with the default first. A subclass may set it in `configure`.
    overlong_choices: tuple[str, ...] = ("truncate", "truncate_left", "split", "drop")
    # Why its examples can't share a row, and why they can't be cut across rows. Each is "" if they can.
    why_not_packed: str = ""
    why_not_cut: str = ""
    # Whether the model shifts the labels, so that a segment's first label is not part of the loss.
    shifts: ClassVar[bool] = True
    # Whether the model generates by continuing its input, so that prompts are padded on the left.
    decoder: ClassVar[bool] = True
    # Whether the loss compares the rows of a batch, so that no two rows of a step may share a text. Its
    # examples must then have hashes of their texts in `values["texts"]`.
    distinct_texts: ClassVar[bool] = False
    # Whether its loss is a sum over the labels of one part's tokens, which can then have loss weights.
    weighs_labels: ClassVar[bool] = False
    labelled_part: ClassVar[int] = 0
    # Whether a filler row would affect its loss. If so, a batch has filler only if it has no other row.
    avoids_filler: ClassVar[bool] = False
    # Whether `observe` and `settle` must look at the data first. A subclass may set it in `configure`.
    scans = False
    # For a classifier: the name of each label id, and the `problem_type` of the model's config.
    label_names: tuple[str, ...] = ()
    problem_type = ""

    def __init__(self, spec: Spec, vocabulary: Vocabulary) -> None:
        self.spec = spec
        self.vocabulary = vocabulary
        self.options: OptionsT = _read_options(type(self), spec)
        # Whether batches are prompts for evaluation. They have no labels, and the answers are in
        # `Examples.references`.
        self.generate: bool = getattr(self.options, "generate", False)
        self.pad_id = self._find_pad_id()
        self.position_offset = (
            vocabulary.position_offset if spec.position_offset is None else spec.position_offset
        )
        self.padding_side = spec.padding_side or "right"
        if self.generate:
            self._configure_prompts()
        if any(source.loss_weight for source in spec.sources) and (self.generate or not self.weighs_labels):
            reason = (
                "with generate=True there is no loss" if self.generate else "its loss is not one per token"
            )
            raise SpecError(
                f"The task {spec.task} can't use loss_weight: {reason}. Leave it out. To favour some "
                "records, put them in a source of their own, with a larger weight in a mixture."
            )
        self.images = ImageExamples(spec, vocabulary, vocabulary.processor) if vocabulary.processor else None
        if self.images:
            self.why_not_packed = self.why_not_packed or self.images.family.why_not_packed
            self.why_not_cut = "it would cut inside an image"
        self.configure()
        self.overlong = spec.overlong or self.overlong_choices[0]
        if self.overlong not in self.overlong_choices:
            raise SpecError(
                f'overlong="{self.overlong}" would break the examples of this {spec.task} task. '
                f"Choose from: {', '.join(self.overlong_choices)}."
            )

    def configure(self) -> None:
        """Check the options and the tokenizer, and set what follows from them. It must be quick."""

    def observe(self, chunk: Chunk) -> set[Observation]:
        """What `settle` needs to know of these records. It runs in a worker, and the result is cached."""
        return set()

    def settle(self, seen: Mapping[str, Set[Observation]], complete: bool) -> dict[str, Any] | None:
        """Return the options that follow from each source's observations, or None to scan more data."""
        return {}

    def source_settings(self, source: str) -> Any:
        """A plain value that `encode` needs for the source of this name. It arrives as `Chunk.settings`."""
        return None

    def check(self) -> None:
        """Before the first batch, run the checks that are too slow for `configure`."""

    def token_settings(self) -> Any:
        """Return all that affects `encode`, except the tokenizer and the task's name, as plain values.

        The result is part of the cache key. Leave out what `encode` doesn't read, so that jobs can share
        examples.
        """
        return self.options

    def fingerprint(self) -> dict[str, str]:
        """Texts outside the spec that the examples depend on, such as a chat template, by name."""
        return {}

    @abstractmethod
    def encode(self, chunk: Chunk, tokenizer: Tokenizer) -> Examples:
        """Return the records' examples in order, except for records passed to `chunk.reject`.

        Most tasks make one example per record. The result is cached, so it can't depend on `max_length`, the
        layout or the seed.
        """

    def fit(self, examples: Examples, counts: Counts) -> Examples:
        """Cut to length, keeping the order. The window counts the records that vanish here as overlong.

        The pieces of an example that is split must be views of its tokens.
        """
        return overlong.fit(examples, self.spec.max_length, self.overlong, counts)

    def add_noise(self, examples: Examples, key: int) -> Examples:
        """The examples with this epoch's noise, in the same order. All randomness must come from `key`."""
        return examples

    def count_labels(self, examples: Examples, leading: Bools | bool = True) -> Ints:
        """Count each example's labels that enter the loss. `leading` says whether it starts a segment."""
        return examples.tokens.count_labels(skip=(leading & self.shifts) * 1)

    def slot_lengths(self, examples: Examples) -> list[Ints]:
        """For each part, the width that each example needs. It is used for a row's cost and for padding."""
        return [part.lengths for part in examples.parts]

    def tensors(self, frame: Frame) -> dict[str, Tensor]:
        """The model's keyword arguments."""
        grid = frame.grid()
        tensors = {"input_ids": grid.ids()}
        if (mask := self.dense_mask(frame)) is not None:
            tensors["attention_mask"] = mask
        elif not frame.packed:
            tensors["attention_mask"] = grid.attention_mask()
        if not self.generate:
            # Otherwise a first token would be predicted from a pad, or from another example.
            follows_others = frame.packed or frame.padding.left
            tensors["labels"] = grid.labels(skip_first=self.shifts and follows_others)
        if frame.packed or frame.padding.left or self.spec.position_offset is not None:
            tensors["position_ids"] = grid.positions(self.position_offset)
        if frame.packed and mask is None:
            tensors |= segment_borders(grid)
        return tensors

    def dense_mask(self, frame: Frame) -> Tensor | None:
        """The `[B,1,L,L]` mask for `tensors`, or None if the batch has none."""
        return frame.grid().dense_mask(self.spec.dense_mask) if self.spec.dense_mask else None

    def require_special(self, role: str) -> int:
        """The id of the tokenizer's "eos", "mask" or other such token."""
        token = self.vocabulary.special_id(role)
        if token is None:
            article = "an" if role[0] in "aeiou" else "a"
            raise SpecError(
                f"The task {self.spec.task} needs a tokenizer with {article} {role} token, and "
                f"{self.vocabulary.name} has none. Use the tokenizer of a model that is trained this way."
            )
        return token

    def _find_pad_id(self) -> int:
        if self.spec.pad_token_id is not None:
            check_range("pad_token_id", self.spec.pad_token_id, 0, self.vocabulary.size - 1)
            return self.spec.pad_token_id
        for role in ("pad", "eos"):
            if (token := self.vocabulary.special_id(role)) is not None:
                return token
        raise SpecError(f"{self.vocabulary.name} has neither a pad nor an eos token. Pass pad_token_id.")

    def _configure_prompts(self) -> None:
        self.why_not_packed = "with generate=True the model writes on after each prompt"
        if not self.decoder:
            return
        if self.spec.padding_side == "right":
            raise SpecError(
                "With generate=True the model writes on after the prompt, so pads can't stand there. "
                "Leave out padding_side."
            )
        self.padding_side = "left"
        # A prompt must keep its end, where generation starts.
        self.overlong_choices = ("truncate_left", "drop")


def _read_options(task: type[Task[Any]], spec: Spec) -> Any:
    bases = (base for parent in task.__mro__ for base in getattr(parent, "__orig_bases__", ()))
    options = next(kind for base in bases for kind in get_args(base) if isinstance(kind, type))
    names = [field.name for field in msgspec.structs.fields(options)]
    if spec.options and not names:
        raise SpecError(f'The task {spec.task} has no options, but got "{min(spec.options)}". Leave it out.')
    for name in spec.options:
        check_choice(f"{spec.task} option", name, names)
    try:
        return msgspec.convert(spec.options, options)
    except msgspec.ValidationError as error:
        cause = str(error).replace("`$.", "`")
        raise SpecError(f"An option of {spec.task} is wrong: {cause}. See docs/tasks.md.") from error
