"""A short summary of a spec, as the heading of a preview or a report."""

from rich.text import Text

from batchwell.v1.spec_pb2 import Spec
from batchwell_server.cli.terminal import printable
from batchwell_server.sources import urls

_MAX_NAMES = 3


def heading(spec: Spec) -> Text:
    settings = "  ".join(f"{name}={value}" for name, value in name_settings(spec).items())
    return Text.assemble((name_data(spec), "bold"), "\n", (settings, "dim"))


def name_data(spec: Spec) -> str:
    """Name the data. URLs lose their query and login, which may be secret, since people share the output.

    >>> name_data(Spec(data=["https://me:secret@host/a.jsonl?key=secret", "b?.jsonl"]))
    'https://host/a.jsonl, b?.jsonl'
    """
    names = [urls.public(name) for name in spec.data] or sorted(spec.mixture)
    more = f" and {len(names) - _MAX_NAMES:,} more" if len(names) > _MAX_NAMES else ""
    return printable(", ".join(names[:_MAX_NAMES]) + more)


def name_settings(spec: Spec) -> dict[str, str]:
    return {
        "task": printable(spec.task.name),
        "tokenizer": printable(spec.tokenizer),
        "layout": printable(spec.layout or "pad"),
        "max_length": str(spec.max_length),
        "batch_size": str(spec.batch_size),
    }
