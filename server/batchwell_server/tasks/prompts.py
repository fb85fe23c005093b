"""A prompt and its response as plain strings, for the tasks that tokenize the two apart."""

import numpy as np

from batchwell_server.core.examples import Examples
from batchwell_server.sources.chunk import Chunk, Shape
from batchwell_server.tokenizer.tokenizer import Tokenizer


def prompt_shapes(generate: bool) -> tuple[Shape, ...]:
    """Return the shapes that these tasks can read. With `generate`, the response is optional."""
    return (Shape(("prompt",), ("response",), trained=False) if generate else Shape(("prompt", "response")),)


def encode_prompts(chunk: Chunk, tokenizer: Tokenizer, generate: bool) -> Examples:
    """Return examples of two parts, the prompt and the response, without special tokens.

    With `generate`, the second part is empty, and the response's text becomes the example's reference.
    """
    prompts = chunk.columns["prompt"]
    responses = [response or "" for response in chunk.columns.get("response", [""] * len(chunk))]
    kept = []
    for index, pair in enumerate(zip(prompts, responses, strict=True)):
        if all(isinstance(value, str) for value in pair):
            kept.append(index)
            if not (generate or pair[1].strip()):
                chunk.count(index, "noted.empty_reply")
        else:
            cause = 'it holds a list of messages where this task reads a string (task="sft" reads messages)'
            chunk.reject(index, "not_text", cause)
    prompts, responses = [prompts[index] for index in kept], [responses[index] for index in kept]
    return Examples(
        (tokenizer.encode(prompts), tokenizer.encode([""] * len(kept) if generate else responses)),
        chunk.records[kept],
        references=np.array(responses, object) if generate else None,
    )
