"""Run a transform in a worker, from the texts that the server read for its job."""

import importlib
import inspect
import json
import sys
import traceback
from collections.abc import Callable, Iterator
from contextlib import contextmanager, redirect_stdout
from functools import lru_cache, partial
from importlib.abc import Loader, MetaPathFinder
from importlib.machinery import ModuleSpec
from operator import attrgetter
from pathlib import Path
from types import ModuleType
from typing import Any

import msgspec

from batchwell.errors import SpecError
from batchwell_server.core.transform import ModuleText, Transform
from batchwell_server.sources.faults import Fault, kind_of
from batchwell_server.sources.formats.blocks import Record

# The outputs of a transform for one record are numbered in this many bits.
OUTPUT_BITS = 20

_encode = msgspec.msgpack.Encoder().encode
_decode = msgspec.msgpack.Decoder(list[dict]).decode  # type: ignore[type-arg]


class _OwnModules(MetaPathFinder, Loader):
    """Imports a transform's modules from their texts, and keeps them apart from any other version's."""

    def __init__(self, texts: tuple[ModuleText, ...]) -> None:
        self._texts = {one.name: one for one in texts}
        self._imported: dict[str, ModuleType] = {}

    @contextmanager
    def importable(self) -> Iterator[None]:
        hidden = {name: sys.modules.pop(name) for name in self._texts if name in sys.modules}
        sys.modules.update(self._imported)
        sys.meta_path.insert(0, self)
        try:
            with redirect_stdout(sys.stderr):  # Nobody reads a private server's stdout, so it would fill up.
                yield
        finally:
            sys.meta_path.remove(self)
            self._imported = {name: sys.modules.pop(name) for name in self._texts if name in sys.modules}
            sys.modules.update(hidden)

    def find_spec(self, name: str, path: Any = None, target: Any = None) -> ModuleSpec | None:
        if not (text := self._texts.get(name)):
            return None
        spec = ModuleSpec(name, self, origin=text.path or None, is_package=text.is_package)
        spec.has_location = bool(text.path)
        if text.is_package and text.path:
            spec.submodule_search_locations = [str(Path(text.path).parent)]
        return spec

    def exec_module(self, module: ModuleType) -> None:
        text = self._texts[module.__name__]
        exec(compile(text.text, text.path, "exec", dont_inherit=True), vars(module))

    def describe(self, error: BaseException) -> str:
        """Describe the error, with the innermost line of its traceback that is in the transform's code."""
        paths = {one.path for one in self._texts.values()}
        frames = [one for one in traceback.extract_tb(error.__traceback__) if one.filename in paths]
        place = f" ({Path(frames[-1].filename).name}, line {frames[-1].lineno})" if frames else ""
        words = " ".join(str(error).split())[:300].encode(errors="replace").decode()
        return f"{type(error).__name__}{': ' * bool(words)}{words}{place}"


class LoadedTransform:
    def __init__(self, transform: Transform) -> None:
        self._name = f"the transform {transform.name}"
        self._modules = _OwnModules(transform.modules)
        options = json.loads(transform.options)
        try:
            with self._modules.importable():
                function = attrgetter(transform.function)(importlib.import_module(transform.modules[0].name))
        except (Exception, SystemExit) as error:
            raise SpecError(
                f"The transform {transform.name} can't be loaded: {self._modules.describe(error)}. "
                "Fix its file, or install what it imports where the server runs."
            ) from None
        try:
            inspect.signature(function).bind({}, **options)
        except (TypeError, ValueError) as error:
            raise SpecError(
                f"The transform {transform.name} can't be called with a record and the options "
                f"{transform.options[:200]}: {error}. Pass the options that it takes."
            ) from None
        self._function: Callable[[Record], Any] = partial(function, **options)

    def apply(self, records: list[Record | Fault]) -> list[list[Record] | list[Fault]]:
        """For each record, the list of records that the transform makes from it."""
        with self._modules.importable():
            return [[one] if isinstance(one, Fault) else self._apply(one) for one in records]

    def _apply(self, record: Record) -> list[Record] | list[Fault]:
        try:
            result = self._function(record)
        except (Exception, SystemExit) as error:
            return self._fault(f"raised {self._modules.describe(error)}")
        outputs = [] if result is None else result if isinstance(result, list) else [result]
        if wrong := [one for one in outputs if not isinstance(one, dict)]:
            what = f"{'a list with an item' if outputs is result else 'a value'} that is {kind_of(wrong[0])}"
            return self._fault(f"returned {what}, not a dict, a list of dicts or None")
        if len(outputs) > 1 << OUTPUT_BITS:
            return self._fault(f"returned more records than the limit of {1 << OUTPUT_BITS:,}")
        try:
            # Make a deep copy in plain types, so that no two records share an object.
            copies: list[Record] = _decode(_encode(outputs))
        except (TypeError, ValueError, OverflowError, RecursionError, msgspec.MsgspecError) as error:
            return self._fault(f"returned a record that is not plain data ({str(error)[:200]})")
        return copies

    def _fault(self, cause: str) -> list[Fault]:
        return [Fault(f"{self._name} {cause}", "transform")]


load_transform = lru_cache(maxsize=16)(LoadedTransform)
