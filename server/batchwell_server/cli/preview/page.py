"""Batches as one HTML page, with no script and nothing to fetch."""

from pathlib import Path

import jinja2
import numpy as np

from batchwell_server.cli.heading import name_data, name_settings
from batchwell_server.cli.lengths import histogram, percentiles
from batchwell_server.cli.preview.pieces import Piece
from batchwell_server.cli.preview.rows import Line
from batchwell_server.cli.preview.sample import Preview
from batchwell_server.cli.terminal import count, printable

_MAX_BINS = 48
# If a mask is wider than this, its picture shows only every n-th query.
_MAX_QUERIES = 512


def render_page(sample: Preview) -> str:
    environment = jinja2.Environment(
        loader=jinja2.FileSystemLoader(Path(__file__).parent),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.filters |= {"count": count, "number": "{:,}".format, "share": "{:.1%}".format, "show": _show}
    return environment.get_template("page.html").render(
        data=name_data(sample.spec),
        settings=name_settings(sample.spec),
        batches=sample.batches,
        unused=sample.unused,
        advice=sample.advice,
        examples=sample.lengths.total(),
        bins=histogram(sample.lengths, _MAX_BINS),
        median=percentiles(sample.lengths)["p50"],
        mask_paths=_mask_paths,
        position_paths=_position_paths,
        positions_of=_positions_of,
    )


def _show(text: str) -> str:
    return printable(text, keep="\n\t").replace("\n", "↵").replace("\t", "⇥")


def _positions_of(piece: Piece, line: Line) -> str:
    """Format a piece's positions: "7", "7 8" if two tokens share a character, or "7:1" for two rows."""
    columns = line.positions[:, piece.column : piece.column + len(piece.ids)].T.tolist()
    columns = columns[:1] if piece.thumbnail else columns
    return " ".join(":".join(map(str, column)) for column in columns)


def _mask_paths(line: Line) -> dict[str, str]:
    """For each kind of query, an SVG path that covers the keys that it sees. Each query is one row."""
    kinds = ["padding"] * line.width
    for piece in (piece for segment in line.segments for piece in segment.pieces):
        kinds[piece.column : piece.column + len(piece.ids)] = [piece.kind] * len(piece.ids)
    stride = -(-line.width // _MAX_QUERIES)
    paths = dict.fromkeys(kinds[::stride], "")
    for query in range(0, line.width, stride):
        first, stop = line.visible_keys[:, query].tolist()
        paths[kinds[query]] += f"M{first} {query}H{stop}v{stride}H{first}z"
    return paths


def _position_paths(line: Line) -> list[str]:
    """For each row of positions, an SVG path through its corners, in a box that is 1 high."""
    heights = 1 - line.positions / max(line.positions.max(), 1)
    paths = []
    for positions, height in zip(line.positions, heights, strict=True):
        corners = [0, *(np.flatnonzero(np.diff(positions, 2)) + 1).tolist(), line.width - 1]
        paths.append("M" + "L".join(f"{column + 0.5} {height[column]:.3f}" for column in corners))
    return paths
