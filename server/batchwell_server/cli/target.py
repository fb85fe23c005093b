"""What `preview`, `stats` and `warm` work on: a spec, and the server to ask."""

import functools
import inspect
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from batchwell.errors import SpecError
from batchwell.v1.spec_pb2 import Spec
from batchwell_server.cli.flags import DEFAULT_BATCH_SIZE, override, spec_flags

if TYPE_CHECKING:
    from batchwell._connect.connection import Connection

_REQUIRED = {"data": "chats.jsonl", "tokenizer": "openai-community/gpt2", "task": "sft", "max_length": "2048"}


@dataclass(frozen=True, kw_only=True)
class Target:
    spec: Spec
    # None means that a private server is started.
    address: str | None
    # The other keywords of `Connection`.
    access: dict[str, Any]

    def connect(self) -> "Connection":
        from batchwell._connect.connection import Connection

        return Connection(self.address, **self.access)


def takes_target(command: Callable[..., None]) -> Callable[..., None]:
    """Replace a command's first parameter, a `Target`, by the arguments and flags that make one."""
    _, *own = inspect.signature(command).parameters.values()
    *shared, _ = inspect.signature(_make_target).parameters.values()

    @functools.wraps(command)
    def run(**arguments: Any) -> None:
        own_arguments = {parameter.name: arguments.pop(parameter.name) for parameter in own}
        command(_make_target(**arguments), **own_arguments)

    parameters = [*own, *spec_flags(), *shared]
    signature = inspect.Signature([each.replace(kind=inspect.Parameter.KEYWORD_ONLY) for each in parameters])
    run.__signature__ = signature  # type: ignore[attr-defined]
    run.__annotations__ = {each.name: each.annotation for each in parameters}
    return run


def _flag(text: str, *names: str, **more: Any) -> Any:
    return typer.Option(*names, help=text, rich_help_panel="Connection", **more)


def _make_target(
    files: Annotated[
        list[Path] | None,
        typer.Argument(metavar="SPEC.yaml", help="The keywords of BatchDataset. Flags override them."),
    ] = None,
    server: Annotated[
        str | None, _flag("Default: a private one.", envvar="BATCHWELL_ADDRESS", metavar="ADDRESS")
    ] = None,
    auth_token: Annotated[
        str | None, _flag("The server's token.", envvar="BATCHWELL_AUTH_TOKEN", metavar="TOKEN")
    ] = None,
    tls: Annotated[bool, _flag("Use TLS, and trust the system's CAs.", "--tls")] = False,
    tls_ca: Annotated[Path | None, _flag("Use TLS, and trust this CA.", metavar="FILE")] = None,
    tls_cert: Annotated[Path | None, _flag("This client's certificate.", metavar="FILE")] = None,
    tls_key: Annotated[Path | None, _flag("Its private key.", metavar="FILE")] = None,
    timeout: Annotated[float, _flag("How long to try while no server answers.", metavar="SECONDS")] = 20,
    **flags: Any,
) -> Target:
    # Imported here, so that the other commands start quickly.
    from batchwell._connect.releases import with_order
    from batchwell._describe.spec import to_spec

    spec = to_spec(override(_read_file(files, flags["data"]) if files else {}, flags))
    given = {"data" if field.name == "mixture" else field.name for field, _ in spec.ListFields()}
    if missing := [name for name in _REQUIRED if name not in given]:
        example = " ".join(f"--{name.replace('_', '-')} {_REQUIRED[name]}" for name in missing)
        raise SpecError(f"The spec has no {', '.join(missing)}. Name a spec file, or pass flags: {example}")
    if not spec.HasField("batch_size"):
        spec.batch_size = DEFAULT_BATCH_SIZE
    pem = {"ca": tls_ca, "cert": tls_cert, "key": tls_key}
    access = {"auth_token": auth_token, "tls": pem if any(pem.values()) else tls, "timeout": timeout}
    return Target(spec=with_order(spec), address=server or None, access=access)


def _read_file(files: list[Path], data: list[str] | None) -> dict[str, Any]:
    """Read the spec file, and explain the error if it is really a data file.

    A shell expands `--data *.jsonl` into one flag and further arguments, which look like spec files.
    """
    from batchwell_server.cli.spec_file import read_spec_file

    remedy = 'For several data files, put the glob in quotes (--data "chats/*.jsonl") or repeat --data.'
    if len(files) > 1:
        raise SpecError(f"Pass one spec file at most, not {files[0]} and {files[1]}. {remedy}")
    try:
        return read_spec_file(files[0])
    except SpecError as error:
        if data and Path(data[-1]).suffix == files[0].suffix:
            raise SpecError(f"{error}\nIt was taken for a spec file. {remedy}") from error
        raise
