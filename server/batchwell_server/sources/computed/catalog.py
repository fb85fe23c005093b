"""The transforms that a server offers. A client sends only a name, and nothing here runs any code."""

from collections.abc import Sequence
from dataclasses import replace
from importlib.metadata import entry_points
from importlib.util import find_spec
from pathlib import Path

from batchwell._describe.suggestions import hint_for
from batchwell.errors import SpecError
from batchwell_server.core.transform import ModuleText, Transform
from batchwell_server.sources.computed.code import public_functions, read_module, version_of, with_own_imports

ENTRY_POINT_GROUP = "batchwell.transforms"


class Catalog:
    """Files are read at every look-up, so a job that starts after an edit gets the new code."""

    def __init__(self, files: Sequence[Path] = (), *, unrestricted: bool = False) -> None:
        """`unrestricted` is for a private server, whose only client started it and may name any file."""
        self._files = [file.resolve() for file in files]
        self._unrestricted = unrestricted

    def names(self) -> list[str]:
        return sorted({*self._in_files(), *entry_points(group=ENTRY_POINT_GROUP).names})

    def look_up(self, transform: Transform) -> Transform:
        name, folders = transform.name, []
        path, _, function = name.rpartition(":")
        if self._unrestricted and path.endswith(".py"):
            name, module, folders = function, read_module(Path(path).expanduser().resolve()), [Path.cwd()]
        elif name in (in_files := self._in_files()):
            function, module = name, in_files[name]
        elif installed := entry_points(group=ENTRY_POINT_GROUP, name=name):
            function, module = installed[name].attr, _installed_module(installed[name].module)
        else:
            raise self._unknown(name)
        modules = with_own_imports(module, folders)
        version = version_of(function, modules)
        return replace(transform, name=name, function=function, modules=modules, version=version)

    def _in_files(self) -> dict[str, ModuleText]:
        found: dict[str, ModuleText] = {}
        for module in map(read_module, self._files):
            for name in public_functions(module):
                if found.setdefault(name, module) != module:
                    raise SpecError(
                        f"Two files of --transforms define {name}: {Path(found[name].path).name} and "
                        f"{Path(module.path).name}. Rename one, or start its name with an underscore."
                    )
        return found

    def _unknown(self, name: str) -> SpecError:
        names = self.names()
        remedy = (
            'Pass the function itself, or its file and name: "clean.py:strip".'
            if self._unrestricted
            else "A shared server runs only what its operator installed: `batchwell serve --transforms "
            f"FILE.py`, or the entry point group {ENTRY_POINT_GROUP}."
        )
        return SpecError(
            f'Unknown transform "{name[:200]}".{hint_for("transform", name[:200], names)} '
            f"This server has: {', '.join(names) or 'none'}. {remedy}"
        )


def _installed_module(name: str) -> ModuleText:
    top, *inner = name.split(".")
    spec = find_spec(top)  # Only the top package: given a dotted name, `find_spec` would import its parents.
    paths = [Path(spec.origin)] if spec and spec.origin and not inner else []
    for folder in (spec and spec.submodule_search_locations) or ():
        place = Path(folder, *inner)
        paths += [place / "__init__.py", place.with_name(f"{place.name}.py")]
    for path in paths:
        if path.suffix == ".py" and path.is_file():
            return read_module(path, name)
    raise SpecError(f"The transform's module {name} is not installed as a Python file. Install it again.")
