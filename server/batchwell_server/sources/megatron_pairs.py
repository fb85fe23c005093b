"""Finding Megatron's pairs of files. The `.bin` is listed, and its `.idx` goes with it."""

from collections.abc import Callable, Iterable

from msgspec.structs import replace

from batchwell.errors import DataError
from batchwell_server.sources.extents import File

_TOKENS, _INDEX = ".bin", ".idx"


def find_pairs(
    name: str, found: list[File], find: Callable[[str], list[File]], *, required: bool
) -> list[File]:
    """Pair the `.bin` and `.idx` files that `name` matches, or whose prefix it is.

    If no `.bin` has an index, the result is empty unless `required`, since other formats use these suffixes
    too.
    """
    stem = name[: -len(_TOKENS)] if name.lower().endswith((_TOKENS, _INDEX)) else name
    if stem != name or not found:
        others = [stem + suffix for suffix in (_TOKENS, _INDEX) if stem + suffix != name]
        found = [*found, *(file for other in others for file in find(other))]
    tokens, indexes = _by_stem(found, _TOKENS), _by_stem(found, _INDEX)
    if not (required or tokens.keys() & indexes.keys()):
        return []
    for own, partners, suffix in ((tokens, indexes, _INDEX), (indexes, tokens, _TOKENS)):
        if alone := sorted(own.keys() - partners.keys()):
            raise DataError(
                f"{own[alone[0]].name} has no {alone[0]}{suffix} beside it, and Megatron's files come in "
                "pairs. Put both in one folder, or leave this one out."
            )
    if found and not tokens:
        raise DataError(
            f"Megatron's files are pairs of {_TOKENS} and {_INDEX}, and {found[0].name} "
            "is neither. Name the pair, or pass the right format."
        )
    return [replace(file, index=indexes[stem]) for stem, file in tokens.items()]


def _by_stem(files: Iterable[File], suffix: str) -> dict[str, File]:
    return {file.name[: -len(suffix)]: file for file in files if file.name.lower().endswith(suffix)}
