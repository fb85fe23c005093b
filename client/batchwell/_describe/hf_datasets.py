"""A `datasets.Dataset` as `data`. The private server is another process, so it reads a copy in a file."""

import hashlib
import os
import sys
import tempfile
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from batchwell.errors import SpecError

# A Parquet row group is the unit that is shuffled, and that a worker holds in memory.
_GROUP_BYTES = 1 << 20


def with_datasets_saved(spec: Mapping[str, Any], is_private: bool) -> dict[str, Any]:
    """Save each `Dataset` to a file, and return the keywords with those paths in their place."""
    saved = dict(spec)
    if "datasets" not in sys.modules:
        return saved
    if "data" in spec:
        saved["data"] = _as_path(spec["data"], is_private)
    if isinstance(mixture := spec.get("mixture"), Mapping):
        saved["mixture"] = {
            name: with_datasets_saved(source, is_private) if isinstance(source, Mapping) else source
            for name, source in mixture.items()
        }
    return saved


def _as_path(data: Any, is_private: bool) -> Any:
    kinds = {kind.__name__ for kind in type(data).__mro__ if kind.__module__.startswith("datasets.")}
    if kinds & {"DatasetDict", "IterableDatasetDict"}:
        raise SpecError(f'data has the splits {", ".join(map(str, data))}. Pass one, as in data["train"].')
    if "IterableDataset" in kinds:
        raise SpecError(
            "data is an IterableDataset, which only this process can read. Pass its files, such as "
            '"hf://datasets/org/name/data/*.parquet": batchwell streams them itself.'
        )
    if "Dataset" not in kinds:
        return data
    if not is_private:
        raise SpecError(
            "A datasets.Dataset works only with the private server. Leave out the address and "
            "BATCHWELL_ADDRESS, or save it with to_parquet where the server can read it, and pass that path."
        )
    if data.format["type"] == "custom":
        raise SpecError(
            "data has a function from with_transform or set_transform, which would not be applied. "
            "Apply it with map, or pass it as transform."
        )
    folder = _cache_folder() / "batchwell-datasets"
    try:
        return _save(data, folder)
    except OSError as error:
        raise SpecError(
            f"The Dataset can't be copied to {folder}: {error}. Set XDG_CACHE_HOME to a folder with room."
        ) from error


def _save(dataset: Any, folder: Path) -> Path:
    """Save the dataset under a hash of its content, so that all ranks and a resumed run get the same path."""
    import pyarrow.parquet as pq

    folder.mkdir(mode=0o700, parents=True, exist_ok=True)
    tables = dataset.with_format("arrow")
    # Estimate from the values, since the sizes of Arrow's buffers depend on how the Dataset was built.
    row_bytes = len(repr(tables[:64].to_pylist())) // max(min(len(dataset), 64), 1)
    with tempfile.TemporaryDirectory(dir=folder, prefix=".") as scratch:
        written = Path(scratch, "copy", "data.parquet")
        written.parent.mkdir()
        with pq.ParquetWriter(written, tables[:0].schema.remove_metadata(), compression="zstd") as writer:
            for table in tables.iter(max(_GROUP_BYTES // row_bytes, 1)):
                writer.write_table(table.combine_chunks())
        with written.open("rb") as file:
            path = folder / hashlib.file_digest(file, "sha256").hexdigest()[:24] / written.name
        try:
            # Rename the folder and not the file. That never replaces another rank's copy, which a server may
            # be reading.
            written.parent.rename(path.parent)
        except OSError:
            if not path.exists():
                raise
    return path


def _cache_folder() -> Path:
    given = Path(os.environ.get("XDG_CACHE_HOME", ""))
    return (
        given
        if given.is_absolute()
        else Path.home() / ("Library/Caches" if sys.platform == "darwin" else ".cache")
    )
