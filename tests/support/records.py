"""Read and encode a file in this process, as a worker does."""

from collections import Counter
from dataclasses import dataclass, replace
from functools import cache
from itertools import compress

from batchwell_server.core.spec import Source, Spec
from batchwell_server.tasks import make_task
from batchwell_server.tokenizer.spelling import spell
from tests.support.sources import read_chunks
from tests.support.templates import tokenizers


@dataclass
class Encoded:
    # Of each example, with its parts joined by a line break.
    texts: list[str]
    trained: list[str]
    references: list[str]
    counts: Counter

    def group(self, name):
        return {key.split(".", 1)[1]: n for key, n in self.counts.items() if key.startswith(f"{name}.") and n}

    @property
    def suspects(self):
        """The kind of each field that is worth a warning."""
        return {key.split(".", 1)[1]: key.split(".")[0] for key in self.group("suspect")}


@cache
def _spellings(tokenizer):
    return spell(tokenizer.vocabulary)


def encode_file(path, task="sft", options=None, tokenizer=None, **keywords):
    """The keywords are those of a source, and `on_error`. By default each byte is a token."""
    tokenizer = tokenizer or tokenizers()[1]
    spec = Spec(
        sources=(Source(data=(str(path),)),),
        tokenizer="",
        task=task,
        options=options or {},
        max_length=4096,
        batch_size=2,
    )
    made = make_task(spec, tokenizer.vocabulary)
    spellings, encoded = _spellings(tokenizer), Encoded([], [], [], Counter())

    def text(parts):
        return "\n".join(b"".join(spellings[token] for token in ids).decode() for ids in parts)

    for chunk in read_chunks(path, made.shapes, **keywords):
        if len(chunk):
            examples = made.encode(replace(chunk, settings=made.source_settings("data")), tokenizer)
            ids = [part.tolist() for part in examples.parts]
            trained = [
                map(compress, one, part.tolist("trained"))
                for one, part in zip(ids, examples.parts, strict=True)
            ]
            encoded.texts += map(text, zip(*ids, strict=True))
            encoded.trained += map(text, zip(*trained, strict=True))
            encoded.references += [] if examples.references is None else examples.references.tolist()
        encoded.counts += chunk.counts
    return encoded
