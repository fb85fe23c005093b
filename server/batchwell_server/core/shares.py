"""The keywords that say how much of each source a mixture gives: `weight` or `epochs`, and `stages`."""

import math
from collections.abc import Iterable
from dataclasses import dataclass

from batchwell._describe.suggestions import hint_for
from batchwell.errors import SpecError
from batchwell.v1 import spec_pb2

MAX_EPOCHS = 1000
MAX_STAGES = 100
MAX_TOKENS = 1 << 56

_WEIGHTS_OR_EPOCHS = (
    "For an endless mixture, give each source a weight and pass repeat=True (max_tokens can end it). "
    "For a finite one, give each source epochs, such as epochs=1 for every example once."
)


@dataclass(frozen=True)
class Stage:
    after_tokens: int
    # One for each source, in the order of their names.
    weights: tuple[float, ...]
    ramp_tokens: int = 0


def check_shares(spec: spec_pb2.Spec) -> None:
    if spec.HasField("max_tokens") and not 0 < spec.max_tokens <= MAX_TOKENS:
        raise SpecError(f"max_tokens is {spec.max_tokens:,}. Pass a value from 1 to {MAX_TOKENS:,}.")
    is_finite = any(source.HasField("epochs") for source in spec.mixture.values())
    if (spec.stages or spec.weight_by) and (is_finite or not spec.mixture):
        keyword = "stages" if spec.stages else "weight_by"
        raise SpecError(
            f"{keyword} is about the weights of a mixture, and this spec has none. Leave it out, or give "
            "a mixture whose sources have a weight each."
        )
    for name, source in sorted(spec.mixture.items()):
        _check_source(name, source, is_finite)
    if spec.mixture and not is_finite:
        _check_weights("The mixture", [source.weight for source in spec.mixture.values()])
        if not spec.repeat:
            raise SpecError(
                f"A mixture with weights has no end, as its sources end apart. {_WEIGHTS_OR_EPOCHS}"
            )
    if spec.order in ("", "legacy") and (new := _unsupported_by_legacy(spec, is_finite)):
        raise SpecError(
            f'The order "legacy", which a state of version 1 also selects, does not support {new}. Pass '
            'order="streaming", and load such a state with allow=["order", ...].'
        )


def read_stages(spec: spec_pb2.Spec) -> tuple[Stage, ...]:
    if len(spec.stages) > MAX_STAGES:
        raise SpecError(f"The spec has {len(spec.stages):,} stages, and the limit is {MAX_STAGES}.")
    stages: list[Stage] = []
    for index, stage in enumerate(spec.stages):
        owner = f"stages[{index}]"
        if not stage.HasField("after_tokens") or stage.after_tokens + stage.ramp_tokens > MAX_TOKENS:
            raise SpecError(f"{owner} needs after_tokens: the tokens before it, up to {MAX_TOKENS:,}.")
        if unknown := sorted(set(stage.weights) - set(spec.mixture)):
            hint = hint_for("source", unknown[0], list(spec.mixture))
            raise SpecError(f'{owner} has a weight for "{unknown[0]}", which is not in the mixture.{hint}')
        if missing := sorted(set(spec.mixture) - set(stage.weights)):
            raise SpecError(
                f'{owner} has no weight for "{missing[0]}". Name every source, with 0 for one to leave out.'
            )
        _check_weights(owner, stage.weights.values())
        if stages and stage.after_tokens < (free := stages[-1].after_tokens + (stages[-1].ramp_tokens or 1)):
            raise SpecError(
                f"{owner} begins after {stage.after_tokens:,} tokens, but the stage before it, with its "
                f"ramp, leaves room only from {free:,}. Put the stages in order, or shorten that ramp."
            )
        weights = tuple(weight for _, weight in sorted(stage.weights.items()))
        stages.append(Stage(stage.after_tokens, weights, stage.ramp_tokens))
    return tuple(stages)


def _check_source(name: str, source: spec_pb2.Source, is_finite: bool) -> None:
    if is_finite and source.HasField("weight"):
        raise SpecError(
            f'The source "{name}" has a weight, in a mixture that also has epochs. {_WEIGHTS_OR_EPOCHS}'
        )
    if not source.HasField("epochs" if is_finite else "weight"):
        raise SpecError(f'The source "{name}" has neither a weight nor epochs. {_WEIGHTS_OR_EPOCHS}')
    if is_finite and not 0 < source.epochs <= MAX_EPOCHS:
        raise SpecError(
            f'The source "{name}" has epochs={source.epochs:g}. Pass a number above 0 and up to '
            f"{MAX_EPOCHS:,}, or leave the source out."
        )


def _check_weights(owner: str, weights: Iterable[float]) -> None:
    weights = list(weights)
    if wrong := [weight for weight in weights if not 0 <= weight < math.inf]:
        raise SpecError(f"{owner} has the weight {wrong[0]:g}. Pass a finite number from 0.")
    if not any(weights):
        raise SpecError(f"{owner} has no weight above 0. Give at least one source some.")


def _unsupported_by_legacy(spec: spec_pb2.Spec, is_finite: bool) -> str:
    given = {
        "epochs": is_finite,
        "a weight of 0": not all(source.weight for source in spec.mixture.values()),
        'weight_by="tokens"': spec.weight_by == "tokens",
        "stages": spec.stages,
        "max_tokens": spec.max_tokens,
    }
    return next((what for what, is_given in given.items() if is_given), "")
