"""An example's tokens as pieces of text, each trained, untrained or masked."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

from batchwell.v1.service_pb2 import DecodeResponse
from batchwell_server.tensors.grid import IGNORED_LABEL


@dataclass(frozen=True, kw_only=True)
class Piece:
    """One token, or several tokens that share the bytes of one character."""

    column: int
    ids: tuple[int, ...]
    spelling: bytes
    # "trained", "untrained" or "masked".
    kind: str
    special: bool
    has_label: bool
    # The text of its label, if that is not evident from the input.
    target: str = ""
    # If the piece is all the placeholders of an image: a small copy of the image, as a data URL.
    thumbnail: str = ""

    @property
    def text(self) -> str:
        return _text(self.spelling)


def read_pieces(ids: list[int], labels: Sequence[int], column: int, decoding: DecodeResponse) -> list[Piece]:
    already_shifted = decoding.decoder and not decoding.model_shifts
    evident = [*ids[1:], None] if already_shifted else ids
    pieces: list[Piece] = []
    for offset, (index, label, shown) in enumerate(zip(ids, labels, evident, strict=True)):
        has_label = label != IGNORED_LABEL
        hidden = has_label and label != shown and not decoding.label_names
        target = _text(_spelling(label, decoding)) if hidden else ""
        if has_label:
            kind = "masked" if hidden and not already_shifted else "trained"
            target = decoding.label_names[label] if decoding.label_names else target
        else:
            kind = "masked" if decoding.tokens[index].mask else "untrained"
        piece = Piece(
            column=column + offset,
            ids=(index,),
            spelling=_spelling(index, decoding),
            kind=kind,
            special=decoding.tokens[index].special,
            has_label=has_label,
            target=target,
        )
        if pieces and _continues(pieces[-1], piece):
            last = pieces.pop()
            piece = replace(
                last, ids=(*last.ids, index), spelling=last.spelling + piece.spelling, target=piece.target
            )
        pieces.append(piece)
    return pieces


def _continues(last: Piece, piece: Piece) -> bool:
    """Whether `piece` continues a character of `last`. A character that spans two kinds is shown as bytes."""
    inside_character = piece.spelling[0] >> 6 == 0b10
    return inside_character and last.kind == piece.kind != "masked" and not last.target


def _spelling(index: int, decoding: DecodeResponse) -> bytes:
    return decoding.tokens[index].text or f"<id {index}>".encode()


def _text(spelling: bytes) -> str:
    return spelling.decode(errors="backslashreplace")
