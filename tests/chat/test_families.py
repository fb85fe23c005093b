"""Small templates in the manner of real ones whose last turn, or what follows it, is unusual."""

import pytest

from batchwell_server.chat.messages import Rejected
from tests.support.templates import CHATML, TEMPLATES, call, chat_of, marked, result, say

TALK = [say("user", "q"), say("assistant", "a"), say("user", "r"), say("assistant", "b")]
CALLS = [say("user", "q"), say("assistant", "", tool_calls=[call(1, "Oslo")]), result(1, "rain"), TALK[1]]
DOCUMENTS = {"documents": [{"title": "Tides", "text": "High at noon."}]}

OPEN, CLOSE = "<|START_OF_TURN_TOKEN|>", "<|END_OF_TURN_TOKEN|>"
SPEAKER = "{{ {'user': '<|USER_TOKEN|>', 'assistant': '<|CHATBOT_TOKEN|>'}.get(m.role, '<|SYSTEM_TOKEN|>') }}"
CALL = (
    "{% for c in m.tool_calls or [] %}{{ c.function.name }}({{ c.function.arguments | tojson }}){% endfor %}"
)

# As Apriel 1.6: the last reply is left open, and the generation prompt stands inside the loop.
OPEN_ENDED = (
    "{% for m in messages %}<|{{ m.role }}|>{{ m.content }}"
    "{% if m.role == 'assistant' and (not loop.last or closed) %}<|end|>{% endif %}"
    "{% if loop.last and m.role != 'assistant' %}<|assistant|>Steps:{% endif %}{% endfor %}"
)
# As Command R+ for tools: an instruction follows the last message, and nothing ends a turn with calls.
INSTRUCTED = (
    f"{{% for m in messages %}}{OPEN}{SPEAKER}{{{{ m.content }}}}{CALL}"
    f"{{{{ '' if m.tool_calls else '{CLOSE}' }}}}{{% endfor %}}{OPEN}<|SYSTEM_TOKEN|>Write an action.{CLOSE}"
    f"{{% if add_generation_prompt %}}{OPEN}<|CHATBOT_TOKEN|>{{% endif %}}"
)
# As Command A for documents: they follow the last message, and the next header is always printed.
GROUNDED = (
    f"{{% for m in messages %}}{OPEN}{SPEAKER}{{{{ m.content }}}}{CLOSE}{{% endfor %}}{OPEN}<|SYSTEM_TOKEN|>"
    "{% if documents %}{% for tool in tools %}{{ tool }}{% endfor %}"
    f"{{% for one in documents %}}{{{{ one.text }}}}{{% endfor %}}{{% endif %}}{CLOSE}{OPEN}<|CHATBOT_TOKEN|>"
)
# As R1 Distill Qwen: a reply's calls and its words are a turn each, even where it has no words.
TWO_TURNS = (
    f"{{% for m in messages %}}{{% if m.tool_calls %}}<|assistant|>{CALL}</s>{{% endif %}}"
    "<|{{ m.role }}|>{{ m.content }}{{ '</s>' if m.role == 'assistant' }}{% endfor %}"
    "{{ '<|assistant|><think>' if add_generation_prompt }}"
)


def closed_reasoning(turn, prompt):
    """As DeepSeek V3.1 and V3.2: a turn and the generation prompt spell empty reasoning differently."""
    return (
        f"{{% for m in messages %}}<|{{{{ m.role }}}}|>{{{{ '{turn}' if m.role == 'assistant' }}}}"
        "{{ m.content }}{{ '</s>' if m.role == 'assistant' }}{% endfor %}"
        f"{{{{ '<|assistant|>{prompt}' if add_generation_prompt }}}}"
    )


@pytest.mark.parametrize(
    ("source", "messages", "arguments", "trained", "notes"),
    [
        (OPEN_ENDED, TALK, None, ["a<|end|>", "b"], ["no_stop_token"]),
        (OPEN_ENDED, TALK[:3], None, ["a<|end|>"], []),
        (OPEN_ENDED, TALK, {"closed": True}, ["a<|end|>", "b<|end|>"], []),
        (OPEN_ENDED + "<|end|>", TALK, None, ["a<|end|>", "b<|end|>"], []),
        (INSTRUCTED, TALK, None, [f"a{CLOSE}", f"b{CLOSE}"], []),
        (INSTRUCTED, CALLS, None, ['weather({"city": "Oslo"})', f"a{CLOSE}"], ["no_stop_token"]),
        (GROUNDED, TALK, None, [f"a{CLOSE}", f"b{CLOSE}"], []),
        (GROUNDED, TALK, DOCUMENTS, [f"a{CLOSE}", f"b{CLOSE}"], []),
        (TWO_TURNS, CALLS, None, ['weather({"city": "Oslo"})</s>', "a</s>"], []),
        (
            TWO_TURNS,
            [TALK[0], CALLS[1] | {"content": "w"}],
            None,
            ['weather({"city": "Oslo"})</s>', "w</s>"],
            [],
        ),
        (closed_reasoning("</think>", "<think></think>"), TALK, None, ["a</s>", "b</s>"], []),
        (closed_reasoning("<think></think>", "</think>"), TALK, None, ["a</s>", "b</s>"], []),
        (closed_reasoning("</think>", "<think>"), TALK[:2], None, ["</think>a</s>"], []),
    ],
    ids=lambda value: "" if isinstance(value, str) else None,
)
def test_only_what_the_model_writes_is_trained(source, messages, arguments, trained, notes):
    chat = chat_of(source)
    rendered = chat.render([], messages, None, None, arguments)
    assert [rendered.text[start:stop] for start, stop in rendered.spans] == trained
    assert rendered.notes == notes
    assert all(
        one == rendered for one in chat.render_most([([], messages, None, None, arguments)] * 2).values()
    )


def test_a_records_documents_are_printed():
    assert "High at noon." in chat_of(GROUNDED).render([], TALK, None, None, DOCUMENTS).text


def test_tags_that_leave_out_the_stop_token_are_noted():
    source = CHATML.replace(
        "{{ m.content }}",
        "{% if m.role == 'user' %}{{ m.content }}{% else %}{% generation %}{{ m.content }}{% endgeneration %}"
        "{% endif %}",
    )
    assert chat_of(source).render([], TALK).notes == ["no_stop_token"]


@pytest.mark.parametrize(
    ("source", "notes"), [(CHATML, []), (TEMPLATES["glm4moe"], ["no_stop_token"])], ids="ab"
)
def test_a_missing_stop_is_noted_where_no_spans_are_found(source, notes):
    assert chat_of(source, train_on="all").render([], TALK).notes == notes


def test_a_system_message_that_is_left_out_is_rejected_or_noted():
    chat = chat_of(CHATML.replace("in messages", "in messages if m.role != 'system'"))
    with pytest.raises(Rejected, match='of the role "system"'):
        chat.render([], [say("system", "Be brief."), *TALK])
    assert chat.render([], [say("system", "Answer: q"), *TALK]).notes == ["system_unprinted"]


def test_a_records_switch_moves_the_edge_as_template_args_do():
    chat, off = (
        chat_of(TEMPLATES["qwen3"], template_args={"enable_thinking": True}),
        {"enable_thinking": False},
    )
    assert marked(chat.render([], TALK[:2], None, None, off)).endswith("</think>\n\n⟦a<|im_end|>⟧\n")
    assert marked(chat.render([], TALK[:2])).endswith("⟦<think>\n\n</think>\n\na<|im_end|>⟧\n")
