"""Expand each image's marker in a rendered conversation, as a processor does before it tokenizes."""

import re
from bisect import bisect_right
from itertools import accumulate

from batchwell_server.chat.messages import Message, Rejected
from batchwell_server.chat.spans import Rendered, Span
from batchwell_server.core.images import ImagePlan, StoredImage, images_in
from batchwell_server.processors.family import Family
from batchwell_server.processors.pixels import plan_image
from batchwell_server.sources.images.files import BAD_IMAGE


def expand_markers(rendered: Rendered, messages: list[Message], family: Family | None) -> Rendered:
    if family is None or not (images := images_in(messages)):
        return rendered
    ends = [found.end() for found in re.finditer(re.escape(family.marker), rendered.text)]
    if len(ends) != len(images):
        raise Rejected(
            "image_markers",
            f"its rendered text has {family.marker} {len(ends)} times, for {len(images)} images",
        )
    expansions = [family.expand(plan_of(image, family)) for image in images]
    growth = [0, *accumulate(len(expansion) - len(family.marker) for expansion in expansions)]

    def moved(spans: list[Span]) -> list[Span]:
        return [
            (start + growth[bisect_right(ends, start)], stop + growth[bisect_right(ends, stop)])
            for start, stop in spans
        ]

    pieces = zip(rendered.text.split(family.marker), [*expansions, ""], strict=True)
    text = "".join(piece + expansion for piece, expansion in pieces)
    return Rendered(text, moved(rendered.spans), moved(rendered.literal), rendered.notes)


def plan_of(image: StoredImage, family: Family) -> ImagePlan:
    try:
        return plan_image(family, image.width, image.height)
    except ValueError as error:
        cause = f"the processor can't take an image of {image.width} x {image.height}: {error}"
        raise Rejected(BAD_IMAGE, cause) from None
