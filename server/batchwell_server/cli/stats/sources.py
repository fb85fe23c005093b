"""What each source of a recipe holds, and how much of it the run will take."""

import math
from collections.abc import Iterator, Mapping
from typing import Any

from batchwell.v1.service_pb2 import SourceTotals
from batchwell_server.core.spec import Spec
from batchwell_server.steps.schedule import expected_tokens, period_at

# Beyond about this many passes, repeating pretraining data gains little (Muennighoff et al., 2023).
_MANY_PASSES = 4


def describe_sources(spec: Spec, surveyed: Mapping[str, SourceTotals]) -> dict[str, dict[str, Any]]:
    """Return each source's size and planned use, under the keys of `batchwell stats --json`."""
    totals = [surveyed[source.name] for source in spec.sources]
    sizes = [one.tokens / one.passes if one.tokens else 0 for one in totals]
    row_tokens = [one.tokens / max(one.rows, 1) for one in totals]
    if not spec.repeat or spec.has_epochs:
        planned = [size * (source.epochs or 1) for size, source in zip(sizes, spec.sources, strict=True)]
        if spec.max_tokens and (spec.repeat or spec.max_tokens < sum(planned)):
            planned = [tokens * spec.max_tokens / (sum(planned) or 1) for tokens in planned]
    elif spec.max_tokens:
        planned = expected_tokens(spec, row_tokens)
    else:
        shares = zip(period_at(spec, 0).shares, row_tokens, strict=True)
        planned = [share * (1 if spec.weight_by == "tokens" else size) for share, size in shares]
    has_end = bool(spec.max_tokens) or not spec.repeat
    return {
        source.name: {
            "tokens": round(size),
            "examples": round(one.examples / one.passes) if one.tokens else 0,
            "estimated": one.is_sample or one.passes < 1,
            "token_share": tokens / (sum(planned) or 1),
            "planned_tokens": round(tokens) if has_end else None,
            "planned_rows": round(tokens / per_row) if has_end and size else None,
            "passes": tokens / size if has_end and size else None,
        }
        for source, one, size, per_row, tokens in zip(
            spec.sources, totals, sizes, row_tokens, planned, strict=True
        )
    }


def planned_steps(sources: Mapping[str, Mapping[str, Any]], step_rows: int) -> int | None:
    """Estimate the steps of the whole training run. Returns None if it is endless."""
    rows = [source["planned_rows"] for source in sources.values() if source["planned_rows"] is not None]
    return math.ceil(sum(rows) / step_rows) if rows else None


def advise_on_sources(spec: Spec, sources: Mapping[str, Mapping[str, Any]]) -> Iterator[str]:
    for name, source in sources.items():
        if not source["tokens"] and len(sources) > 1:
            yield f'The source "{name}" gives no example, which stops a run. Mend it, or leave it out.'
        elif not spec.has_epochs and (source["passes"] or 0) > _MANY_PASSES:
            yield (
                f'The run takes {source["passes"]:,.1f} passes over "{name}". Unless that is meant, lower '
                "its weight or max_tokens."
            )
    if late := [stage for stage in spec.stages if 0 < spec.max_tokens <= stage.after_tokens]:
        yield f"The stage after {late[0].after_tokens:,} tokens is never reached. Raise max_tokens."
