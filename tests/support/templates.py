"""The chat templates that ship with `trl`, a tokenizer for all of them, and conversations."""

import json
import re
import tempfile
from functools import cache
from importlib.util import find_spec
from itertools import product
from pathlib import Path

from batchwell_server.chat.chat import Chat
from batchwell_server.tokenizer.tokenizer import Tokenizer
from tests.support.tokenizers import load_tokenizer, token_a_byte

_FOLDER = Path(find_spec("trl").origin).parent / "chat_templates"
TEMPLATES = {path.stem: path.read_text() for path in sorted(_FOLDER.glob("*.jinja"))}

CHATML = (
    "{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content }}<|im_end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)

_TAG = re.compile(r"(\{%-?\s*)(end)?generation(\s*-?%\})")
_CONTROL_TOKEN = re.compile(r"<[|｜][\w▁]+[|｜]?>|<\w+\|>|<\w+_of_\w+>|\[/?[A-Z_]+\]")


def is_tagged(source):
    return bool(_TAG.search(source))


def untagged(source):
    """The same template with no generation tags. `with` keeps their scope and their white space."""
    return _TAG.sub(r"\1\2with\3", source)


@cache
def tokenizers():
    """A token a byte, and the control tokens of every template: in `transformers`, and in batchwell."""
    control_tokens = sorted(set(_CONTROL_TOKEN.findall("".join(TEMPLATES.values()))))
    reference = token_a_byte(control_tokens, bos_token="<s>", eos_token="</s>")
    with tempfile.TemporaryDirectory() as folder:
        reference.save_pretrained(folder)
        return reference, Tokenizer(load_tokenizer("bytes", Path(folder), (), False))


def chat_of(source, **options):
    return Chat(tokenizers()[1].vocabulary, chat_template=source, **options)


def marked(rendered):
    """The text with each span in ⟦ ⟧."""
    text = rendered.text
    for start, stop in reversed(rendered.spans):
        text = f"{text[:start]}⟦{text[start:stop]}⟧{text[stop:]}"
    return text


def say(role, content, **fields):
    return {"role": role, "content": content, **fields}


def call(number, value, name="weather"):
    function = {"name": name, "arguments": {"city": value}}
    return {"id": f"call0000{number}", "type": "function", "function": function}


def result(number, content):
    return say("tool", content, name="weather", tool_call_id=f"call0000{number}")


def forms_of(messages):
    """The ways in which someone might hand these messages to `apply_chat_template`, the usual one first."""
    for parts, json_arguments, null in product((False, True), (False, True), (True, False)):
        form = json.loads(json.dumps(messages))
        for message in form:
            for tool_call in message.get("tool_calls", ()) if json_arguments else ():
                function = tool_call["function"]
                function["arguments"] = json.dumps(function["arguments"], ensure_ascii=False)
            if parts:
                message["content"] = [{"type": "text", "text": message["content"]}]
            elif null and "tool_calls" in message and not message["content"]:
                message["content"] = None
        yield form
