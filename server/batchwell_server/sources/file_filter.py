"""Filter the files that a source's names match, by `exclude` and by the source's pin."""

from collections.abc import Sequence
from fnmatch import fnmatchcase

from batchwell.errors import SpecError
from batchwell_server.sources.extents import File
from batchwell_server.sources.faults import quoted


class FileFilter:
    def __init__(self, exclude: Sequence[str], only: frozenset[str] = frozenset()) -> None:
        """`only` has the names of the pinned files. If it is empty, any name is allowed."""
        self.only = only
        self.excluded: set[str] = set()
        self._patterns = exclude
        self._unused = set(exclude)

    def among(self, files: list[File]) -> list[File]:
        if not (self._patterns or self.only):
            return files
        return [file for file in files if self._takes(file.name)]

    def check_patterns(self) -> None:
        """Refuse a pattern that matched no file. A misspelt one would let held-out data into training."""
        if self._unused:
            raise SpecError(
                f"exclude has {quoted(sorted(self._unused))}, which matches no file of its source. "
                "Name a file as errors and previews do, or take this out of exclude."
            )

    def _takes(self, name: str) -> bool:
        # Megatron's `.idx` is included or excluded together with its `.bin`.
        names = {name, name[:-4] + ".bin"} if name.lower().endswith(".idx") else {name}
        if matching := {one for one in self._patterns if any(_matches(each, one) for each in names)}:
            self._unused -= matching
            self.excluded.update([name] if len(names) == 1 else [])
            return False
        return not self.only or not self.only.isdisjoint(names)


def _matches(name: str, pattern: str) -> bool:
    """A pattern must match whole components of the path, and may match a folder.

    >>> [_matches("web/2024/a[1].gz", one) for one in ("a[1].gz", "2024/*.gz", "web/", "24", "*.zst")]
    [True, True, True, False, False]
    """
    path, pattern = f"/{name}/", f"/{pattern.strip('/')}/"
    return pattern in path or fnmatchcase(path, f"*{pattern}*")
