"""The keyword `keep`: columns that are delivered with a record's examples."""

from collections.abc import Collection, Sequence

import msgspec
import numpy as np

from batchwell_server.core.arrays import Array
from batchwell_server.core.examples import KEPT
from batchwell_server.sources.columns import Column, pick
from batchwell_server.sources.formats.blocks import Record

_encode = msgspec.json.Encoder(enc_hook=str, decimal_format="number").encode


def kept_values(records: list[Record], keys: Collection[Column], keep: Sequence[str]) -> dict[str, Array]:
    """As `Chunk.values`. Dates become ISO text, bytes base64, and NaN null.

    >>> kept_values([{"ID": 7, "meta": {"url": "a"}}], ["ID", "meta"], ["id", "meta.url"])[KEPT][0]
    b'{"id":7,"meta.url":"a"}'
    """
    if not keep:
        return {}
    rows = zip(*(pick(records, keys, [name]) for name in keep), strict=True)
    return {KEPT: np.array([_encode(dict(zip(keep, row, strict=True))) for row in rows], object)}
