import pytest

from batchwell.errors import SpecError
from tests.support.templates import CHATML, TEMPLATES, chat_of, say, tokenizers

MANY = "{% for a in range(100000) %}{% for b in range(100000) %}"
LONG = "{% set x = 'x' * 3000000 %}{% set same = 'x' * 3000000 %}"
GROWING = "{% set ns = namespace(x='ab', list=[1], number=3) %}{% for _ in range(1000) %}"


@pytest.mark.parametrize(
    ("source", "error"),
    [
        (MANY + "{% endfor %}{% endfor %}", "steps"),
        (
            "{% for a in range(100000) %}{% for b in range(100000) if false %}{% endfor %}{% endfor %}",
            "steps",
        ),
        (MANY + "x" * 100 + "{% endfor %}{% endfor %}", "longer than"),
        (
            "{% macro f(n) %}{% if n %}{{ f(n - 1) }}{{ f(n - 1) }}{% endif %}{% endmacro %}{{ f(60) }}",
            "steps",
        ),
        ("{% macro f() %}{{ f() }}{% endmacro %}{{ f() }}", "recursion"),
        (GROWING + "{% set ns.x = ns.x + ns.x %}{% endfor %}", "longer than"),
        (GROWING + "{% set ns.x = ns.x ~ ns.x %}{% endfor %}", "longer than"),
        (GROWING + "{% set ns.x = [ns.x, ns.x]|join %}{% endfor %}", "longer than"),
        (GROWING + "{% set ns.x = ns.x.replace('a', 'aa') %}{% endfor %}", "longer than"),
        (
            GROWING + "{% set x %}{{ ns.x }}{{ ns.x }}{% endset %}{% set ns.x = x %}{% endfor %}",
            "longer than",
        ),
        (GROWING + "{% set ns.list = ns.list + ns.list %}{% endfor %}", "longer than"),
        (GROWING + "{% set ns.number = ns.number * ns.number %}{% endfor %}", "bits"),
        (
            GROWING + "{% for _ in range(1000) %}{% set ns.x = ns.x + 'more' %}{% endfor %}{% endfor %}",
            "steps",
        ),
        *(
            (LONG + "{% for _ in range(90000) %}{% if " + search + " %}{% endif %}{% endfor %}", "steps")
            for search in ["'y' in x", "'y' is in x", "x == same", "x.find('y')", "x|replace(x, '')", "x[1:]"]
        ),
        ("{% set r = range(100000) %}{% for _ in r %}{{ 7 in r }}{% endfor %}", "steps"),
        ("{{ 'x' * 100000000 }}", "longer than"),
        ("{{ 9 ** 999999 }}", "bits"),
        ("{{ range(10000000)|list }}", "Range too big"),
    ],
)
def test_a_template_that_never_ends_is_stopped(source, error):
    with pytest.raises(SpecError, match=error):
        chat_of(source + CHATML).check()


def test_a_loop_that_only_some_record_starts_is_stopped_too():
    chat = chat_of(
        "{% if 'go' in messages[0].content %}" + MANY + "{% endfor %}" * 2 + "{% endif %}" + CHATML
    )
    chat.check()
    with pytest.raises(SpecError, match="steps"):
        chat.render("go", "a")
    assert chat.render("stay", "a").spans


@pytest.mark.parametrize(
    ("source", "error"),
    [
        ("{{ messages.__class__.__name__ }}", "unsafe"),
        ("{{ messages.append(1) }}", "unsafe"),
        ("{{ dict.mro() }}", "no attribute"),
        ("{{ namespace(_private=1) }}", "underscore"),
        ("{% include 'other.jinja' %}", "no loader"),
        ("{{ [1, 2]|random }}", "No filter named 'random'"),
    ],
)
def test_a_template_reaches_only_its_variables(source, error):
    with pytest.raises(SpecError, match=error):
        chat_of(source + CHATML).check()


def test_the_budget_grows_with_the_conversation():
    pairwise = "{% for a in messages %}{% for b in messages %}{% endfor %}{% endfor %}"
    assert (
        len(chat_of(pairwise + CHATML).render([], [say("user", "q"), say("assistant", "a")] * 400).spans)
        == 400
    )
    assert len(chat_of(TEMPLATES["qwen3"]).render("q", "word " * 2_000_000).text) > 10_000_000


def test_the_date_is_fixed():
    assert chat_of("{{ strftime_now('%d %b %Y') }}" + CHATML).render("q", "a").text.startswith("01 Jan 2025")


def test_the_dialect_of_jinja_is_that_of_transformers():
    source = (
        "  {% set kept = 'outer' %}\n{{ {'é': '<&>', 'a': [1]}|tojson(indent=1, sort_keys=true) }}"
        "{{ dict(dict.fromkeys('ab'), c=1) }}{{ namespace(self=2).self }}{{ tools }}"
        "{{ documents }}{{ missing }}"
        "{% for m in messages %}{{ m|list }}{% if m.role == 'user' %}{{ m.content }}{% continue %}{% endif %}"
        "{% generation %}{% set kept = 'inner' %}{{ m.content }}{% endgeneration %}{{ kept }}{% endfor %}\n"
    )
    messages = [say("user", "q"), say("assistant", "a", reasoning="r")]
    expected = tokenizers()[0].apply_chat_template(messages, chat_template=source, tokenize=False)
    assert chat_of(source).render([], messages).text == expected
