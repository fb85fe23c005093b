"""A survey's totals as the report that `--json` prints. Its keys are public: add to them, never rename."""

from typing import Any

from batchwell._connect.connection import Connection
from batchwell._deliver.stats import group_counters
from batchwell.v1.service_pb2 import SurveyRequest
from batchwell.v1.spec_pb2 import Spec
from batchwell_server.cli.lengths import histogram, percentiles
from batchwell_server.cli.progress import run_survey
from batchwell_server.cli.stats.advice import advise
from batchwell_server.cli.stats.sources import advise_on_sources, describe_sources, planned_steps
from batchwell_server.core.spec import read_spec

_MAX_BINS = 12
# The tokens sampled from each source of a recipe, which is about 100 MB of text.
_SAMPLE_TOKENS = 20_000_000


def take_report(
    connection: Connection, spec: Spec, world_size: int, epoch: int, exact: bool
) -> dict[str, Any]:
    request = SurveyRequest(spec=spec, world_size=world_size, epoch=epoch, compare_layouts=True)
    checked = read_spec(spec)
    is_recipe = checked.max_tokens or checked.stages or checked.has_epochs or spec.weight_by
    if is_recipe and not (exact or checked.is_legacy):
        request.sample_tokens = _SAMPLE_TOKENS
    totals = run_survey(connection, request, "Counting")
    # A server of the first release sends no totals per source.
    sources = describe_sources(checked, totals.sources) if totals.sources else {}
    layouts = {
        name: {
            "steps": layout.steps,
            "tokens": layout.tokens,
            "slots": layout.slots,
            "padding_share": _share(layout.slots - layout.tokens, layout.slots),
        }
        for name, layout in sorted(totals.layouts.items(), key=lambda item: (-item[1].slots, item[0]))
    }
    report = {
        "read": totals.counters.get("read", 0),
        "delivered": totals.counters.get("delivered", 0),
        **(groups := group_counters(totals.counters)),
        "first": {
            group: {name: totals.firsts[key] for name in names if (key := f"{group}.{name}") in totals.firsts}
            for group, names in groups.items()
        },
        "examples": totals.examples,
        "tokens": totals.tokens,
        "loss_tokens": totals.loss_tokens,
        "trained_share": _share(totals.loss_tokens, totals.tokens),
        "images": totals.counters.get("images", 0),
        "image_tokens": (image_tokens := totals.counters.get("image_tokens", 0)),
        "image_share": _share(image_tokens, totals.counters.get("tokens", 0)),
        "lengths": percentiles(totals.lengths),
        "histogram": [each._asdict() for each in histogram(totals.lengths, _MAX_BINS)],
        "steps": totals.steps,
        "batch_size": spec.batch_size,
        "world_size": world_size,
        "layout": spec.layout or "pad",
        "layouts": layouts,
        "cache_bytes": totals.cache_bytes,
        "is_sample": any(source.is_sample for source in totals.sources.values()),
        "sources": sources,
        "planned_steps": planned_steps(sources, spec.batch_size * world_size),
    }
    advice = (*advise(report, totals.counters, totals.firsts), *advise_on_sources(checked, sources))
    return report | {"advice": list(advice)}


def _share(part: int, whole: int) -> float:
    return part / whole if whole else 0.0
