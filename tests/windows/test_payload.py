"""A window's rows come back from their stored form as they were, in any choice and order."""

import numpy as np

from batchwell_server.core.examples import Examples
from batchwell_server.core.tokens import Tokens
from batchwell_server.layouts.layout import Rows
from batchwell_server.windows import payload
from batchwell_server.windows.payload import dump_rows, load_rows, schema_of


def random_rows(rng):
    sizes = rng.integers(1, 4, rng.integers(1, 20))
    count, parts = sizes.sum(), []
    for _ in range(rng.integers(1, 3)):
        kinds = {"ids": rng.choice(["u2", "u4"]), "trained": bool, "targets": "u4", "ends": "u1"}
        names = ["ids", *(name for name in list(kinds)[1:] if rng.random() < 0.5)]
        columns = {
            name: rng.integers(0, 2 if name == "trained" else 200, 500).astype(kinds[name]) for name in names
        }
        parts.append(Tokens(columns, rng.integers(0, 400, count), rng.integers(0, 40, count)))
    references = np.array([f"é{n}" * n for n in range(count)], object) if rng.random() < 0.5 else None
    kinds = {
        "kept": np.array([b"\0" * n for n in range(count)], object),
        "scores": rng.random((count, 3), np.float32),
        "label": rng.random(count) < 0.5,
    }
    values = {name: one for name, one in kinds.items() if rng.random() < 0.5}
    records, files = rng.integers(0, 1 << 43, count), rng.integers(0, 9, count)
    return Rows(Examples(tuple(parts), records, files, references, values), sizes)


def plain(rows):
    examples = rows.examples
    parts = [
        {name: (column.dtype, part.tolist(name)) for name, column in part.columns.items()}
        for part in examples.parts
    ]
    references = None if examples.references is None else examples.references.tolist()
    values = {name: (one.dtype, one.tolist()) for name, one in examples.values.items()}
    return rows.sizes.tolist(), parts, values, examples.records.tolist(), examples.files.tolist(), references


def test_any_rows_load_as_they_were_dumped(monkeypatch):
    monkeypatch.setattr(payload, "_BYTES_AT_ONCE", 3000)
    rng = np.random.default_rng(0)
    for _ in range(100):
        rows = random_rows(rng)
        stored, chosen = (
            [row for some in dump_rows(rows) for row in some],
            rng.permutation(len(rows.sizes))[: rng.integers(1, 20)],
        )
        loaded = load_rows([stored[row] for row in chosen], schema_of(rows.examples))
        assert plain(loaded) == plain(rows.take(chosen))
