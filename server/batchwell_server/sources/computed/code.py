"""The code of a transform, read from its files without running any of it."""

import ast
import sysconfig
from collections.abc import Iterable, Iterator, Sequence
from functools import lru_cache
from importlib.util import decode_source, resolve_name
from pathlib import Path

from batchwell.errors import SpecError
from batchwell_server.core.digests import digest
from batchwell_server.core.transform import ModuleText


def read_module(path: Path, name: str = "") -> ModuleText:
    """Read a module's text. By default, its name follows from the packages that contain the file."""
    is_package = path.name == "__init__.py"
    if not name:
        parts, folder = [] if is_package else [path.stem.replace(".", "_")], path.parent
        while (folder / "__init__.py").is_file() and folder.name:
            parts.insert(0, folder.name)
            folder = folder.parent
        name = ".".join(parts)
    try:
        module = ModuleText(name, str(path), decode_source(path.read_bytes()), is_package)
        _parse(module.text)
    except OSError as error:
        raise SpecError(
            f"The transform's file {path} can't be read: {error.strerror}. Check its path."
        ) from None
    except (SyntaxError, ValueError) as error:
        line = f", line {error.lineno}" if isinstance(error, SyntaxError) and error.lineno else ""
        cause = getattr(error, "msg", error)
        raise SpecError(
            f"{path.name}{line} is not valid Python: {cause}. Fix the transform's file."
        ) from None
    return module


def public_functions(module: ModuleText) -> list[str]:
    """The public functions that the file itself defines. Imported ones are not offered as transforms."""
    functions = (one.name for one in _parse(module.text).body if isinstance(one, ast.FunctionDef))
    return [name for name in functions if not name.startswith("_")]


def with_own_imports(module: ModuleText, folders: Sequence[Path] = ()) -> tuple[ModuleText, ...]:
    """The module, and the modules that it may import from its package, its root folder or `folders`."""
    root = Path(module.path).parents[module.name.count(".") + module.is_package]
    is_library = root.name in ("site-packages", "dist-packages") or root == Path(sysconfig.get_path("stdlib"))
    top = module.name.partition(".")[0]
    found, waiting = {module.name: module}, [module]
    while waiting:
        importer = waiting.pop()
        names = _imported(_parse(importer.text), importer)
        for name in _with_parents([importer.name, *names]):
            if name in found or (is_library and name.partition(".")[0] != top):
                continue
            places = [folder.joinpath(*name.split(".")) for folder in (root, *folders)]
            paths = (path for at in places for path in (at / "__init__.py", at.with_name(f"{at.name}.py")))
            if path := next((path for path in paths if path.is_file()), None):
                found[name] = read_module(path, name)
                waiting.append(found[name])
    for name in _with_parents(found):
        found.setdefault(name, ModuleText(name, "", "", is_package=True))  # A folder with no __init__.py.
    return tuple(found.values())


def version_of(function: str, modules: Sequence[ModuleText]) -> str:
    """A digest of the statements that the function needs, and of the user's other modules if it uses any.

    So a saved state still loads after another function is added to the file. Users keep this digest in
    checkpoints, so it hashes the source text: the syntax tree differs between Python releases.
    """
    module, others = modules[0], {one.name: one.text for one in modules[1:]}
    statements, lines = _parse(module.text).body, module.text.split("\n")
    names, reached = {function.partition(".")[0]}, set[ast.stmt]()
    while new := [one for one in statements if one not in reached and not names.isdisjoint(_bound_by(one))]:
        reached.update(new)
        names |= {node.id for one in new for node in ast.walk(one) if isinstance(node, ast.Name)}
    texts = [
        lines[min(node.lineno for node in (one, *getattr(one, "decorator_list", ()))) - 1 : one.end_lineno]
        for one in statements
        if one in reached
    ]
    uses_others = any(name in others for one in reached for name in _imported(one, module))
    return digest(texts, others if uses_others else {})[:12]


@lru_cache(maxsize=256)
def _parse(text: str) -> ast.Module:
    return ast.parse(text)


def _bound_by(statement: ast.AST) -> Iterator[str]:
    """The names that it sets or may change: `A = 1`, `A["key"] = 1` and `A.update(...)` all give "A"."""
    match statement:
        case ast.FunctionDef(name=name) | ast.AsyncFunctionDef(name=name) | ast.ClassDef(name=name):
            yield name
        case ast.Name(id=name, ctx=ast.Store()):
            yield name
        case ast.alias(name=name, asname=alias):
            yield alias or name.partition(".")[0]
        case (
            ast.Subscript(value=ast.Name(id=name), ctx=ast.Store())
            | ast.Attribute(value=ast.Name(id=name), ctx=ast.Store())
            | ast.Expr(value=ast.Call(func=ast.Attribute(value=ast.Name(id=name))))
        ):
            yield name
        case ast.comprehension():
            pass
        case _:
            for child in ast.iter_child_nodes(statement):
                yield from _bound_by(child)


def _imported(tree: ast.AST, module: ModuleText) -> Iterator[str]:
    """Every name that may be a module, wherever the import stands."""
    package = module.name if module.is_package else module.name.rpartition(".")[0]
    for node in ast.walk(tree):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom) and node.level <= len(package.split(".")) * bool(package):
            base = resolve_name("." * node.level + (node.module or ""), package)
            yield from (base, *(f"{base}.{alias.name}" for alias in node.names))


def _with_parents(names: Iterable[str]) -> list[str]:
    return sorted({name.rsplit(".", cut)[0] for name in names for cut in range(name.count(".") + 1)})
