"""A plan gives what Jinja gives, or leaves the conversation to Jinja."""

import random
from datetime import date
from functools import partial, reduce

import pytest

from batchwell.errors import SpecError
from batchwell_server.chat.plans import RenderPlanner
from batchwell_server.chat.tracing import Tracer
from batchwell_server.core.sandbox import Sandbox
from tests.support.data import read_jsonl, shared
from tests.support.templates import TEMPLATES, say

PLANNED = ["smollm2", "llama3_1", "qwen2_5", "qwen3", "gemma3", "gemma4", "mistral", "phi4"]
PLANNED += ["glm4moe", "gptoss"]
PIECES = ["<think>", "</think>", "<tool_response>", "<channel|>", "/nothink", "<|im_end|>", "yes", "%s", "{}"]
PIECES += [*"xa& \n\t\u00a0\u2028\x1c\x85\0\ue000\ue001'\\"]


def variables(messages, **more):
    return {"messages": messages, "tools": None, "bos_token": "<s>", "eos_token": "</s>", **more}


def random_text(rng):
    def piece():
        return (
            rng.choice(PIECES)
            if rng.random() < 0.4
            else chr(rng.choice([0x7F, 0x3000, 0x1F700]) - rng.randrange(99))
        )

    return "".join(piece() for _ in range(rng.choice([0, 1, 2, 4, 4, 9])))


def random_conversations(count):
    rng = random.Random(0)
    for _ in range(count):
        roles = rng.choice(
            [["user", "assistant"], ["system", "user", "assistant"], ["user", "assistant"] * 2]
        )
        messages = [say(role, random_text(rng)) for role in roles]
        if rng.random() < 0.2:
            messages[-1]["reasoning_content"] = random_text(rng)
        yield messages


def count_planned(source, conversations, variables=variables):
    """Compare each conversation that has a plan with Jinja's trace."""
    planner, tracer, planned = RenderPlanner(source, variables), Tracer(source, Sandbox()), 0
    for conversation in conversations:
        messages, tools = conversation if type(conversation) is tuple else (conversation, None)
        if trace := planner.trace(messages, tools):
            assert trace == tracer.run(variables(messages) | {"tools": tools}), conversation
            planned += 1
    return planned


@pytest.mark.parametrize("name", PLANNED)
def test_plans_equal_jinja_on_random_unicode(name):
    assert count_planned(TEMPLATES[name], random_conversations(400)) > 80


@pytest.mark.parametrize("name", PLANNED[:5])
def test_plans_of_prompts_equal_jinja_on_real_chats_and_random_unicode(name):
    chats = [record["messages"] for record in read_jsonl(shared("data/bench/chats.jsonl")).values()][::100]
    for conversations in (chats, random_conversations(200)):
        prompts = (messages[:-1] for messages in conversations)
        assert count_planned(TEMPLATES[name], prompts, partial(variables, add_generation_prompt=True)) > 40


@pytest.mark.parametrize("name", PLANNED[:4])
def test_plans_equal_jinja_on_real_chats_and_serve_nearly_all(name):
    chats = [record["messages"] for record in read_jsonl(shared("data/bench/chats.jsonl")).values()][::8]
    assert count_planned(TEMPLATES[name], chats) > 0.95 * len(chats)


def random_object(rng):
    values = [random_text(rng), 1e20, None, True, [random_text(rng)], {"role": "assistant"}]
    return {
        rng.choice(["role", *"abcdefgh"]): rng.choice(values) for _ in range(rng.choice([0, *[1, 3] * 5]))
    }


def random_tool_talks(count):
    rng = random.Random(0)

    def text():
        return random_text(rng) if rng.random() < 0.1 else f'{rng.random()}"\n é'

    for _ in range(count):
        name, call_id = text(), rng.choice(["abcdefghi", "123456789"])
        function = {"name": name, "description": text(), "parameters": {"properties": random_object(rng)}}
        call = {
            "id": call_id,
            "type": "function",
            "function": {"name": name, "arguments": random_object(rng)},
        }
        messages = [say("user", text()), say("assistant", rng.choice(["", text()]), tool_calls=[call])]
        messages += rng.choice([[], [say("tool", text(), tool_call_id=call_id), say("assistant", text())]])
        yield messages, [{"type": "function", "function": function}]


@pytest.mark.parametrize("name", ["qwen2_5", "qwen3", "qwen3_training", "llama3_1"])
def test_plans_of_tool_calls_equal_jinja(name):
    assert count_planned(TEMPLATES[name], random_tool_talks(200)) > 60


@pytest.mark.slow
def test_plans_of_tool_calls_equal_jinja_in_every_template():
    talks = list(random_tool_talks(200))
    assert sum(count_planned(source, talks) > 60 for source in TEMPLATES.values()) > 70


@pytest.mark.parametrize("name", ["qwen3", "qwen3_training", "glm4moe"])
def test_plans_of_inline_reasoning_equal_jinja(name):
    rng = random.Random(0)

    def reply():
        tags = rng.choice([["<think>", "</think>"]] * 4 + [["</think>"], ["</think>", "<think>", "</think>"]])
        texts = (random_text(rng) if rng.random() < 0.2 else f"\n{rng.random()}\n" for _ in tags)
        return say("assistant", "".join(tag + text for tag, text in zip(tags, texts, strict=True)))

    talks = [[say("user", "q"), reply(), say("user", "r"), reply()][: rng.choice([2, 4])] for _ in range(300)]
    assert count_planned(TEMPLATES[name], talks) > 100


@pytest.mark.parametrize(
    ("expression", "is_planned"),
    [
        *((one, True) for one in ("a|tojson", "a|tojson(indent=2, sort_keys=true)", "{'x': [a]}|tojson")),
        *((one, True) for one in ("a is mapping", "a is string", "'yes' if a", "(a or 1)|tojson")),
        *(
            (one, False)
            for one in ("a", "[a]", "a|length", "a is sequence", "a is iterable", "a.k", "a['k']")
        ),
        *((one, False) for one in ("a.number", "a|attr('number')", "[a]|map(attribute='number')|first")),
        *(
            (one, False)
            for one in ("'k' in a", "a == {}", "a == {'k': 0}", "a in [{'k': 0}]", "a|items|list")
        ),
        *(
            (one, False)
            for one in ("a|tojson|tojson", "a|tojson|length", "a|string|length", "dict(a)|length")
        ),
        *((one, False) for one in ("a|tojson(indent=99)", "([a] * 9)|tojson", "[a]|join|length", "a ~ ''")),
        ("a|tojson(indent=unset)", False),
    ],
)
def test_a_calls_arguments_are_planned_only_where_nothing_looks_into_them(expression, is_planned):
    source = "{% set a = messages[0].tool_calls[0].function.arguments %}{{ " + expression + " }}"
    objects = [{"z": 1, "k": 0}, {"k": 0}, {"number": "é"}, {"k": [None]}]
    talks = [[say("assistant", "", tool_calls=[{"function": {"arguments": one}}])] for one in objects]
    assert count_planned(source, talks) == 3 * is_planned


def test_arguments_that_have_no_json_are_left_to_jinja():
    source = "{{ messages[0].tool_calls[0].function.arguments|tojson }}"
    calls = [[{"function": {"arguments": {"day": day}}}] for day in (1, 2, date(2020, 1, 1))]
    assert count_planned(source, [[say("assistant", "", tool_calls=one)] for one in calls]) == 1


TEXTS = [
    "plain",
    "words",
    "x",
    "yes",
    "a&b",
    "it's",
    "ax",
    "xa",
    "a x a",
    "two\nlines",
    "%s",
    "{0}",
    "ab",
    "Z",
]


def planned_share(expression):
    source = "{% for m in messages %}{% set c = m.content %}{{ " + expression + " }}{% endfor %}"
    conversations = [[say("user", pad + text + pad)] for pad in ("", " \n") for text in ["first", *TEXTS]]
    return count_planned(source, conversations) / (2 * len(TEXTS))


@pytest.mark.parametrize(
    "expression",
    [
        *("c|trim", "c.rstrip('\n')", "('[' ~ c ~ ' ').strip()", "c or 'no'", "c is string", "c|length > 0"),
        *("c == ''", "c == none", "[c, c]|join('-')", "'-'.join([c, c])", "m.get('content')", "c['type']"),
        *("dict(m, role=1).content", "c|default('no', true)", "messages|selectattr('content')|list|length"),
        *("c|tojson", "m|tojson", "c|tojson(true)"),
    ],
)
def test_what_treats_all_texts_alike_is_planned(expression):
    assert planned_share(expression) == 1


@pytest.mark.parametrize(
    "expression",
    [
        *("'x' in c", "'[x' in '[' + c", "c == 'yes'", "'yes' != c", "c.startswith('x')", "c.endswith('x')"),
        *("c.split('x')[-1]", "c.replace('x', 'y')", "c|replace('x', 'y')", "'\n' in c.strip()"),
        *("(c ~ 'x' ~ c).split('x')[1]", "('x' ~ c).replace('x', 'y')", "'x' in c|tojson"),
    ],
)
def test_a_search_is_planned_for_the_texts_in_which_it_finds_nothing(expression):
    assert 0.5 < planned_share(expression) < 1


@pytest.mark.parametrize(
    "expression",
    [
        *("c|length", "c|length > 1", "c[0]", "c[:1]", "c|first", "c|list|length", "c|upper", "c.upper()"),
        *("{c: 1}|tojson", "m", "[c]|string|trim", "c|e", "''|safe + c", "c.split()|length", "c * 2"),
        *(
            "c.strip('a')",
            "c|trim('a')",
            "c < 'n'",
            "'a' < c < 'n'",
            "c in 'yes'",
            "c in ['yes']",
            "'yes' in [c]",
        ),
        *(
            "[c] == ['yes']",
            "{'yes': 1}[c]",
            "{'yes': 1}.get(c)",
            "{c: 1}.yes",
            "dict([(c, 1)]).yes",
            "c.isalpha()",
        ),
        *("c is lower", "c is eq 'yes'", "[c]|select('eq', 'yes')|list|length", "[c]|map('length')|first"),
        *(
            "[c, 'n']|sort|first",
            "[c, 'yes']|unique|list|length",
            "[c].count('yes')",
            "'-'.join(c)",
            "c|join('-')",
        ),
        *("c.format(1)", "c['format'](1)", "'%.1s' % c", "'{:.1}'.format(c)", "loop.cycle(*c)", "c|int"),
        *("(c ~ 'xx').split('xx')[1]", "(c ~ '!').startswith('!', 2)", "(c ~ '!').endswith('!', 0, 3)"),
        "({'yes': 1}.keys() - [c])|length",
        *("'yes' in m.values()", "'yes'.startswith(c)", "'yes'|replace(c, '')", "[c]|map(attribute=0)|first"),
    ],
)
def test_what_looks_into_a_text_is_left_to_jinja(expression):
    assert planned_share(expression) == 0


def test_fields_other_than_texts_belong_to_the_outline():
    source = "{% for m in messages %}{{ m.mood }}{{ m.weight }}{{ m.content }}{% endfor %}"
    fields = [
        {},
        {"mood": "a"},
        {"mood": "b"},
        {"weight": 1},
        {"weight": 1.0},
        {"weight": True},
        {"weight": "1"},
    ]
    assert count_planned(source, [[say("user", "q", **extra)] for extra in fields * 2]) == len(fields)


def test_a_role_that_is_made_of_a_text_is_left_to_jinja():
    source = "{% for m in [{'role': messages[0].name, 'content': 'Hi'}] %}{{ m.content }}{% endfor %}"
    assert count_planned(source, [[say("user", "q", name="assistant")]] * 2) == 0


def test_json_that_the_budget_would_stop_is_left_to_jinja():
    source = "{{ messages[0].tool_calls[0].function.arguments|tojson(indent=8) }}"
    deep = reduce(lambda inner, _: [inner], range(90), [0] * 7000)
    talks = [[say("assistant", "", tool_calls=[{"function": {"arguments": {"a": a}}}])] for a in (1, 2, deep)]
    assert count_planned(source, talks) == 1
    with pytest.raises(SpecError, match="longer than"):
        Tracer(source, Sandbox()).run(variables(talks[-1]))
