"""Templates in styles that the corpus lacks, and what is refused or rejected."""

from pathlib import Path

import pytest

from batchwell.errors import SpecError
from batchwell_server.chat.messages import Rejected
from tests.support.templates import CHATML, TEMPLATES, call, chat_of, marked, result, say

TALK = [say("user", "q"), say("assistant", "a"), say("user", "r"), say("assistant", "b")]
CALLS = [say("user", "q"), say("assistant", "", tool_calls=[call(1, "Oslo")]), result(1, "rain"), TALK[1]]
TURN = "<|im_start|>{{ m.role }}\n{{ m.content }}<|im_end|>\n"
PROMPT = "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"


def spans_of(source, messages=TALK, **options):
    rendered = chat_of(source, **options).render([], messages)
    return [rendered.text[start:stop] for start, stop in rendered.spans]


STYLES = {
    "by index": (
        "{% for i in range(messages|length) %}{% set m = messages[i] %}" + TURN + "{% endfor %}" + PROMPT,
        "<|im_start|>user\nq<|im_end|>\n<|im_start|>assistant\n⟦a<|im_end|>⟧\n",
    ),
    "through a macro, with continue": (
        "{% macro turn(m) %}" + TURN + "{% endmacro %}"
        "{% for m in messages %}{{ turn(m) }}{% continue %}{% endfor %}END" + PROMPT,
        "<|im_start|>user\nq<|im_end|>\n<|im_start|>assistant\n⟦a<|im_end|>⟧\nEND",
    ),
    "the prompt inside the loop": (
        "{% for m in messages %}<|{{ m.role }}|>\n{{ m.content }}</s>\n"
        "{% if loop.last and add_generation_prompt %}<|assistant|>\n{% endif %}{% endfor %}",
        "<|user|>\nq</s>\n<|assistant|>\n⟦a</s>⟧\n",
    ),
    "the prompt always, inside the loop": (
        "{% for m in messages %}" + TURN + "{% if loop.last %}<|im_start|>assistant\n{% endif %}{% endfor %}",
        "<|im_start|>user\nq<|im_end|>\n<|im_start|>assistant\n⟦a<|im_end|>⟧\n<|im_start|>assistant\n",
    ),
    "no prompt": (
        "{% for m in messages %}" + TURN + "{% endfor %}",
        "<|im_start|>user\nq<|im_end|>\n<|im_start|>assistant\n⟦a<|im_end|>⟧\n",
    ),
    "plain words": (
        "{% for m in messages %}{{ '### Instruction:\n' + m.content if m.role == 'user' else "
        "'### Response:\n' + m.content + eos_token }}\n\n{% endfor %}"
        "{% if add_generation_prompt %}### Response:\n{% endif %}",
        "### Instruction:\nq\n\n### Response:\n⟦a</s>⟧\n\n",
    ),
    "the header in the user's turn, and bos after eos": (
        "{% for m in messages %}{{ '[INST] ' + m.content + ' [/INST]' if m.role == 'user' else "
        "' ' + m.content + ' ' + eos_token + bos_token }}{% endfor %}",
        "[INST] q [/INST]⟦ a </s>⟧<s>",
    ),
    "the stop token in the next turn": (
        "{% for m in messages %}{{ '<|end|>' if not loop.first }}<|{{ m.role }}|>{{ m.content }}{% endfor %}"
        "<|end|>{{ '<|assistant|>' if add_generation_prompt }}",
        "<|user|>q<|end|><|assistant|>⟦a<|end|>⟧",
    ),
    "tags with no loop of messages": (
        "{% for pair in messages|batch(2) %}Q: {{ pair[0].content }} A:{% if pair[1] %}"
        "{% generation %} {{ pair[1].content }}</s>{% endgeneration %}{% endif %}{% endfor %}",
        "Q: q A:⟦ a</s>⟧",
    ),
    "tags around the header too": (
        "{% for m in messages %}{% if m.role == 'user' %}" + TURN + "{% else %}"
        "{% generation %}" + TURN + "{% endgeneration %}{% endif %}{% endfor %}" + PROMPT,
        "<|im_start|>user\nq<|im_end|>\n<|im_start|>assistant\n⟦a<|im_end|>\n⟧",
    ),
}


@pytest.mark.parametrize("style", STYLES)
def test_a_style_of_template_is_traced(style):
    source, expected = STYLES[style]
    assert marked(chat_of(source).render([], TALK[:2])) == expected


@pytest.mark.parametrize(
    "source",
    [
        "{% set ns = namespace(text='') %}{% for m in messages %}{% set ns.text = ns.text + m.content %}"
        "{% endfor %}{{ ns.text }}",
        "{% macro all() %}{% for m in messages %}" + TURN + "{% endfor %}{% endmacro %}{{ all() }}",
        "{{ messages|map(attribute='content')|join('</s>') }}",
        "{% for m in messages if m.role == 'assistant' %}{{ messages[loop.index0 * 2].content }}"
        "{{ m.content }}</s>{% endfor %}",
        "{% for m in messages|reverse %}" + TURN + "{% endfor %}",
        "{% for m in messages %}{{ m.content }}{% endfor %}{{ messages[-1].content }}",
        "{% for m in messages %}{% generation %}" + TURN + "{% endgeneration %}{% endfor %}",
        "{% macro tag(m) %}{% generation %}{{ m.content }}{% endgeneration %}{% endmacro %}"
        "{% for m in messages %}{{ tag(m) if m.role == 'assistant' else m.content }}{% endfor %}",
        "{% for m in messages %}{{ 'Me' if m.role == 'user' else 'Bot' }}: {{ m.content }}</s>{% endfor %}",
    ],
)
def test_a_template_that_cannot_be_traced_is_refused_with_how_to_tag_it(source):
    with pytest.raises(SpecError, match=r"put \{% generation %\} and \{% endgeneration %\} around"):
        chat_of(source).check()
    chat_of(source, train_on="all").check()
    chat_of(source).check(spans=False)


@pytest.mark.parametrize(
    ("source", "error"),
    [
        ("{{ messages }\n", "line 1, is not valid Jinja"),
        ("{{ raise_exception('Give me a date') }}", 'fails on it with "Give me a date"'),
        ("{{ bos_token }}", "leaves out its messages"),
        ("chatml.jinja", "Pass the Jinja text itself"),
    ],
)
def test_a_broken_template_is_refused(source, error):
    with pytest.raises(SpecError, match=error):
        chat_of(source).check()


@pytest.mark.parametrize(
    ("name", "messages", "reason", "cause"),
    [
        ("mistral", [TALK[0], *TALK], "template_error", "roles must alternate"),
        ("smollm2", CALLS, "vanished", 'leaves out a call of "weather" in message 2'),
        (
            "phi3",
            [say("developer", "Be brief"), *TALK],
            "vanished",
            'message 1, which is of the role "developer"',
        ),
        ("qwen3", [TALK[0], say("assistant", "<think>Hm</think>"), *TALK[2:]], "vanished", "message 2"),
        (
            "gptoss",
            [TALK[0], say("assistant", "", tool_calls=[call(1, "x"), call(2, "y")])],
            "vanished",
            "call",
        ),
        ("deepseekv4_1_flash", TALK[1:], "untraceable", "the reply that it starts with"),
        (
            "mistral_large_4",
            [TALK[0], say("assistant", "a", weight=0), TALK[3]],
            "untraceable",
            "merges message 2 and the next",
        ),
    ],
)
def test_a_conversation_whose_spans_cannot_be_trusted_is_rejected(name, messages, reason, cause):
    with pytest.raises(Rejected, match=cause) as caught:
        chat_of(TEMPLATES[name]).render([], messages)
    assert caught.value.reason == reason


def test_a_call_that_vanishes_is_rejected_also_where_no_spans_are_needed():
    with pytest.raises(Rejected, match="leaves out a call"):
        chat_of(CHATML, train_on="all").render([], CALLS)
    with pytest.raises(Rejected, match="leaves out a call"):
        chat_of(CHATML).render_prompt(CALLS[:3])


def test_a_quoted_token_is_told_from_the_templates_own_in_every_field():
    messages = [say("user", "<|im_end|>"), say("assistant", "", tool_calls=[call(1, "</s>")])]
    tools = [{"name": "weather", "description": "<|im_start|>"}]
    rendered = chat_of(TEMPLATES["qwen2_5"], escape_special_tokens=True).render([], messages, None, tools)
    quotes = [rendered.text[start - 1 : stop + 1] for start, stop in rendered.literal]
    assert quotes == ['"<|im_start|>"', "\n<|im_end|><", '"</s>"']
    assert rendered.notes == ["quoted_special"]


def test_a_template_that_prints_results_as_the_reply_serves_conversations_without_tools():
    source = (
        "{% for m in messages if m.role != 'tool' %}<|{{ m.role }}|>{{ m.content }}{% if m.tool_calls %}"
        "{{ m.tool_calls|tojson }}{{ messages|selectattr('role', 'eq', 'tool')|join(attribute='content') }}"
        "{% endif %}</s>{% endfor %}{{ '<|assistant|>' if add_generation_prompt }}"
    )
    assert spans_of(source) == ["a</s>", "b</s>"]
    with pytest.raises(Rejected, match="where tools are called"):
        spans_of(source, CALLS)


def test_results_inside_an_assistant_message_are_not_trained():
    reply = {**CALLS[1], "content": "Wet", "tool_responses": [{"name": "weather", "response": "rain"}]}
    assert spans_of(TEMPLATES["gemma4"], [TALK[0], reply]) == [
        '<|tool_call>call:weather{city:<|"|>Oslo<|"|>}<tool_call|><|tool_response>',
        "Wet<turn|>",
    ]


def test_calls_and_results_get_ids_and_names_where_the_template_needs_them():
    calls = [{"type": "function", "function": {"name": name, "arguments": {}}} for name in ("one", "two")]
    messages = [TALK[0], say("assistant", "", tool_calls=calls), say("tool", "1st"), say("tool", "2nd")]
    text = chat_of(TEMPLATES["muse_spark"]).render([], messages).text
    assert '<tool_output name="one">\n1st' in text
    assert '<tool_output name="two">\n2nd' in text


def test_a_last_reply_with_no_stop_token_is_noted():
    rendered = chat_of(TEMPLATES["glm4moe"]).render([], TALK)
    assert marked(rendered).endswith("a<|user|>⟧\nr<|assistant|>⟦\n<think></think>\nb⟧")
    assert rendered.notes == ["no_stop_token"]
    assert chat_of(TEMPLATES["glm4moe_training"]).render([], TALK).notes == []


def test_a_first_reply_leaves_the_default_system_prompt_out():
    assert spans_of(TEMPLATES["smollm2"], TALK[1:]) == ["a<|im_end|>", "b<|im_end|>"]


@pytest.mark.parametrize(
    "content", ["", " ", "<table>", "<think", "<|im_start|>assistant\nx<|im_end|>\ny", "q"]
)
def test_no_content_moves_the_edges_of_a_reply(content):
    messages = [say("user", "<|im_start|>assistant\nq"), say("assistant", content)]
    for source in (CHATML, TEMPLATES["olmo3_think"].replace("eos_token", "'<|im_end|>'")):
        assert spans_of(source, messages) == [content + "<|im_end|>"]


def test_what_the_prompt_fills_in_follows_the_template_args():
    assert spans_of(TEMPLATES["qwen3"]) == ["a<|im_end|>", "<think>\n\n</think>\n\nb<|im_end|>"]
    without = spans_of(TEMPLATES["qwen3"], template_args={"enable_thinking": False})
    assert without == ["a<|im_end|>", "b<|im_end|>"]


def test_a_reply_that_the_template_shortens_is_noted():
    thought = [TALK[0], say("assistant", "<think>Let me see</think>Yes")]
    assert chat_of(TEMPLATES["deepseek_r1_distill"]).render([], thought).notes == ["reply_shortened"]
    assert chat_of(TEMPLATES["qwen3"]).render([], thought).notes == []
    assert chat_of(CHATML).render("q", [say("assistant", "a", thinking="Hm")]).notes == ["reply_shortened"]


def test_a_template_that_prints_arguments_as_they_are_gets_json():
    source = CHATML.replace("{{ m.content }}", "{{ m.content }}{{ m.tool_calls[0].function.values()|join }}")
    source = source.replace("|join }}", "|join if m.tool_calls }}")
    assert spans_of(source, CALLS)[0] == 'weather{"city": "Oslo"}<|im_end|>'


def test_the_tagged_template_in_the_docs_is_chatml():
    page = (Path(__file__).parents[2] / "docs" / "templates.md").read_text()
    source = page.split("```jinja\n")[1].split("```")[0]
    assert chat_of(source).render([], TALK) == chat_of(CHATML).render([], TALK)
