"""From the names in a spec to a source's files, each with its division into extents."""

import codecs
import posixpath
import re
from collections import defaultdict
from concurrent.futures import ThreadPoolExecutor
from itertools import islice

from msgspec.structs import replace

from batchwell.errors import DataError, SpecError
from batchwell_server.core.spec import Source, check_choice
from batchwell_server.sources import urls
from batchwell_server.sources.differences import compare
from batchwell_server.sources.extents import File, Listing
from batchwell_server.sources.faults import quoted
from batchwell_server.sources.file_filter import FileFilter
from batchwell_server.sources.formats import FORMATS
from batchwell_server.sources.formats.megatron import open_index
from batchwell_server.sources.limits import MAX_FILES
from batchwell_server.sources.megatron_pairs import find_pairs
from batchwell_server.sources.pin import Pin
from batchwell_server.sources.places import place_of
from batchwell_server.sources.places.walk import has_wildcard
from batchwell_server.sources.roles import EXTRA_ROLES, ROLES
from batchwell_server.sources.roots import DataRoots
from batchwell_server.sources.sniff import guess, sniff

# These three decide the division, so they are part of the order.
_SNIFFED_FILES = 256
_CHUNKS_IN_TABLE_EXTENT = 64
_EXPANSION = 3

_SNIFFING_THREADS = 16

_BOOKKEEPING = re.compile(
    r"(readme|licen[cs]e|copying|notice|changelog|citation|authors|requirements|checksums|(md5|sha\d+)sums?)"
    r"(\.txt|\.md|\.rst)?|(readme|licen[cs]e)[-_.].*\.(txt|md)|_success|_(common_)?metadata|~\$.*"
    r"|(dataset_infos?|dataset_dict|dataset-metadata|state|croissant)\.json|cache-[0-9a-f]{16}.*\.arrow",
    re.IGNORECASE,
)
_TRAINING = re.compile(r"(?<![a-z])train(ing)?(?![a-z])", re.IGNORECASE)
_HELD_OUT = re.compile(r"(?<![a-z])(test|val|valid|validation|dev|eval)(?![a-z])", re.IGNORECASE)


def list_source(source: Source, roots: DataRoots, chunk_bytes: int) -> Listing:
    _check(source)
    choice = FileFilter(source.exclude)
    files = _find_each(source, roots, choice)
    choice.check_patterns()
    _check_pairs([file for file in files if file.index][:_SNIFFED_FILES])
    divisible = _divisible_lines(
        [file for file in files if file.size > chunk_bytes and not file.index], source
    )
    divided = tuple(_divide(file, source, chunk_bytes, file in divisible) for file in files)
    return Listing(divided, chunk_bytes, tuple(sorted(choice.excluded)))


def list_pinned(source: Source, roots: DataRoots, chunk_bytes: int, pin: Pin) -> Listing:
    """List the pinned files as they are now. Other files are not opened, as they may be half written."""
    choice = FileFilter(source.exclude, frozenset(pin.outline.names))
    files = _find_each(source, roots, choice)
    if differences := compare(pin, files):
        raise DataError(
            f"The files changed during the run ({differences}). Put them back, or make a new BatchDataset "
            'and go on with load_state_dict(state, allow=["files"]).'
        )
    divided = tuple(pin.outline.divide(file, number) for number, file in enumerate(files))
    return Listing(divided, chunk_bytes, tuple(sorted(choice.excluded)))


def empty_files(listing: Listing) -> list[str]:
    """The empty files of kinds that are never validly empty. A failed download leaves such files."""
    empty = (file.name for file in listing.files if not file.size)
    return [name for name in empty if guess(name)[1] or name.lower().endswith(".json")]


def _find_each(source: Source, roots: DataRoots, choice: FileFilter) -> list[File]:
    found: dict[tuple[str, str], File] = {}
    for name in source.data:
        found |= {(file.name, file.url): file for file in _find(name, source.format, roots, choice)}
        _check_count(len(found))
    if not (found or choice.only):
        raise DataError(
            f"exclude leaves no file of {quoted(map(urls.public, source.data))}. Make it narrower."
        )
    return [found[key] for key in sorted(found)]


def _check(source: Source) -> None:
    if source.format:
        check_choice("format", source.format, FORMATS)
    for role in source.columns:
        check_choice("role in columns", role, (*ROLES, *EXTRA_ROLES, "images"))
    if source.encoding:
        try:
            "a".encode(source.encoding)
            codecs.getincrementaldecoder(source.encoding)("batchwell.mark").decode(b"a")
        except (LookupError, ValueError):
            raise SpecError(
                f'Unknown encoding {quoted([source.encoding])}. Pass one by Python\'s name, such as "cp1252".'
            ) from None


def _check_count(count: int) -> None:
    if count > MAX_FILES:
        raise DataError(
            f"The source has more than {MAX_FILES:,} files, which is the limit. Join them into larger ones."
        )


def _find(name: str, format: str, roots: DataRoots, choice: FileFilter) -> list[File]:
    found, is_one = _find_all(name, roots)
    if not (files := choice.among(found)) and found:
        return []
    data = files if is_one else _data_among(files, format)
    # Unless they are asked for, Megatron's files count only where nothing else is data.
    if format == "megatron" or not (format or any(guess(file.name) != ("", False) for file in data)):
        found, required = files if format else data, bool(format)

        def find_beside(other: str) -> list[File]:
            is_top = not is_one and roots.is_top(roots.resolve(name))
            return [] if is_top else choice.among(_find_all(other, roots)[0])

        data = find_pairs(name, found, find_beside, required=required) or data
    if data or choice.only:
        if data and not has_wildcard(name):
            _check_one_split(data, urls.public(name).rstrip("/"))
        return data
    left_out = f" (only {quoted(sorted(file.name for file in files), most=5)})" if files else ""
    raise DataError(
        f'No data file is found at "{urls.public(name)[:500]}"{left_out}. Names are as the server sees them, '
        f"relative to the first of its data roots: {roots}."
    )


def _find_all(name: str, roots: DataRoots) -> tuple[list[File], bool]:
    """All files that the name matches, data or not, and whether it names a single file."""
    url = roots.resolve(name)
    place = place_of(url)
    if file := place.find_file(url, roots):
        return [file], True
    files = list(islice(place.find_files(url, roots), MAX_FILES + 1))
    _check_count(len(files))
    return files, False


def _check_pairs(files: list[File]) -> None:
    """Open Megatron's indexes now, so that a truncated pair is refused at the start and not in mid-run."""
    with ThreadPoolExecutor(_SNIFFING_THREADS) as threads:
        list(threads.map(open_index, files))


def _check_one_split(files: list[File], folder: str) -> None:
    """Refuse a folder with both a training and a held-out set, since training on both is rarely intended."""
    names = sorted(file.name for file in files)
    shared = len(posixpath.dirname(posixpath.commonprefix(names)))
    training = [name for name in names if _TRAINING.search(name[shared:])]
    others = (name for name in names if not _TRAINING.search(name[shared:]))
    if training and (held_out := next((name for name in others if _HELD_OUT.search(name[shared:])), None)):
        raise DataError(
            f'"{folder}" holds a training set ({training[0]}) beside a held-out one ({held_out}). Name '
            f'the files of one with a subfolder or a glob, or pass "{folder}/**" to read them all.'
        )


def _data_among(files: list[File], format: str) -> list[File]:
    """Leave out READMEs and metadata. If no name suggests a format, keep all other files for detection."""
    files = [file for file in files if not _BOOKKEEPING.fullmatch(file.name.rpartition("/")[2])]
    if format and FORMATS[format].prose:
        return files
    named = [file for file in files if guess(file.name) != ("", False)]
    if format:
        read_alike = {name for name, other in FORMATS.items() if other.refine is FORMATS[format].refine}
        family = read_alike if FORMATS[format].refine else {format}
        named = [file for file in named if guess(file.name)[0] in family] or named
    return named or files


def _divisible_lines(files: list[File], source: Source) -> set[File]:
    """The files with one record per line in plain UTF-8.

    Only the first `_SNIFFED_FILES` of each suffix are opened. The rest count as divisible if all of those
    are.
    """

    def is_divisible(file: File) -> bool:
        form = sniff(file, source.format, source.encoding)
        return form.plain and FORMATS[form.format].lines

    by_suffix = defaultdict(list)
    for file in files:
        named, compressed = guess(file.name)
        format = FORMATS[source.format or named or "json"]
        if not compressed and (format.lines or format.refine):
            by_suffix[named].append(file)
    divisible: set[File] = set()
    with ThreadPoolExecutor(_SNIFFING_THREADS) as threads:
        for alike in by_suffix.values():
            # The first is checked without a thread, since starting one takes longer than a cached `sniff`.
            results = [is_divisible(alike[0]), *threads.map(is_divisible, alike[1:_SNIFFED_FILES])]
            results += [all(results)] * (len(alike) - len(results))
            divisible.update(file for file, result in zip(alike, results, strict=True) if result)
    return divisible


def _divide(file: File, source: Source, chunk_bytes: int, by_lines: bool) -> File:
    named, compressed = guess(file.name)
    format = FORMATS.get(source.format or named)
    if by_lines or file.index:
        return replace(file, extent_bytes=chunk_bytes, single_chunk=True)
    if compressed:
        return replace(file, expansion=_EXPANSION)
    if format and format.row_groups:
        return replace(file, extent_bytes=_CHUNKS_IN_TABLE_EXTENT * chunk_bytes, expansion=_EXPANSION)
    return replace(file, single_chunk=bool(format and not format.magic and file.size <= chunk_bytes))
