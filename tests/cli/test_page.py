import os
import re
import shutil
import subprocess

import pytest
from PIL import Image

from tests.support.cli import of_class, output, parse_page, run
from tests.support.data import BERT, GPT2, T5, write_jsonl
from tests.support.glm import save_glm_tokenizer

MARKUP = (
    "</span></p><script>document.title='run'</script><img src=x onerror=\"document.title='run'\">&amp;{{ 7 }}"
)


@pytest.fixture
def write_page(server, folder):
    def write_page(records, *arguments, name="data.jsonl", **flags):
        flags = {"data": write_jsonl(folder / name, records), "max_length": 64} | flags
        output(
            "preview", "--no-shuffle", *arguments, server=server.address, html=folder / "page.html", **flags
        )
        return parse_page((folder / "page.html").read_text(encoding="utf-8"))

    return write_page


def pictures(page):
    """Each mask as it is drawn, one word a query."""
    drawn = []
    for svg in (figure.find("svg") for figure in of_class(page, "mask")):
        width = int(svg.get("viewbox").split()[-1])
        strips = re.findall(r"M(\d+) (\d+)H(\d+)", "".join(path.get("d") for path in svg))
        seen = {int(query): range(int(first), int(stop)) for first, query, stop in strips}
        drawn.append(" ".join("".join(".#"[key in seen[at]] for key in range(width)) for at in range(width)))
    return drawn


def positions(page):
    return [token.get("data-position") for token in of_class(page, "token")]


def test_packed_examples_see_only_themselves_and_count_from_zero(write_page):
    page = write_page(
        [{"text": "a b"}, {"text": "c"}], task="causal", tokenizer=GPT2, layout="pack", max_length=6
    )
    assert pictures(page) == ["#..... ##.... ###... ...#.. ...##. .....#"]
    assert positions(page) == list("01201")
    assert [token.get("class").split()[1][0] for token in of_class(page, "token")] == list("uttut")


def test_examples_that_are_not_isolated_see_those_before_them(write_page):
    flags = {"task": "causal", "tokenizer": GPT2, "layout": "concat", "max_length": 4}
    page = write_page([{"text": "a"}, {"text": "b"}], "--no-isolate", **flags)
    assert pictures(page) == ["#... ##.. ###. ####"]
    assert len(of_class(page, "example")) == 2


def test_glm_has_its_own_mask_and_two_rows_of_positions(write_page, folder):
    page = write_page(
        [{"prompt": "s", "response": "t"}], task="glm", tokenizer=save_glm_tokenizer(folder / "glm")
    )
    assert pictures(page) == ["##... ##... ###.. ####. #####"]
    assert positions(page) == ["0:0", "1:0", "1:1", "1:2", "1:3"]


def test_an_encoder_sees_all_but_the_padding(write_page):
    page = write_page([{"text": "a"}, {"text": "a b"}], task="mlm", tokenizer=BERT)
    assert pictures(page) == ["###. ###. ###. ###.", "#### #### #### ####"]
    assert pictures(write_page([{"prompt": "red", "response": "blue"}], task="seq2seq", tokenizer=T5)) == [
        "## ##",
        "#. ##",
    ]


def test_prompts_see_no_left_padding(write_page):
    records = [{"prompt": "a", "response": "c"}, {"prompt": "a b", "response": "c"}]
    page = write_page(records, task="prefix_lm", tokenizer=GPT2, option="generate=true")
    assert pictures(page) == [".# .#", "## ##"]


def test_the_histogram_counts_more_examples_than_the_page_shows(write_page):
    page = write_page([{"text": "a"}] * 30 + [{"text": "a b c"}] * 10, task="causal", tokenizer=GPT2)
    bars = [bar.findtext("title") for bar in page.find(".//*[@id='lengths']").iter("rect")]
    assert bars == ["30 examples of 2 to 2 tokens", "10 examples of 4 to 4 tokens"]
    assert len(of_class(page, "example")) == 8


def test_a_missing_folder_is_refused_before_any_work(tmp_path):
    flags = {"data": "a.jsonl", "task": "causal", "tokenizer": GPT2, "max_length": 8}
    result = run("preview", html=tmp_path / "absent" / "page.html", **flags)
    assert result.status == 1 and "does not exist" in result.err


def test_chromium_draws_the_page_and_shows_markup_as_text(write_page, folder, tmp_path):
    name = "<img src=x onerror=\"document.title='run'\">\x1b.jsonl"
    write_page([{"text": f"{MARKUP}\x1b[2J 鲸🐋"}], name=name, task="causal", tokenizer=GPT2, max_length=200)
    chromium = shutil.which("chromium") or pytest.skip("chromium is not on PATH")
    quiet = ("gpu", "quic", "background-networking", "component-update", "sync")
    flags = ["--headless", "--no-first-run", *(f"--disable-{feature}" for feature in quiet)]
    flags += ["--no-sandbox"] if os.geteuid() == 0 else []
    flags += [
        f"--user-data-dir={tmp_path}",
        "--window-size=1200,800",
        f"--screenshot={tmp_path / 'page.png'}",
    ]
    command = [chromium, *flags, "--dump-dom", (folder / "page.html").as_uri()]
    page = parse_page(subprocess.run(command, capture_output=True, encoding="utf-8", check=True).stdout)

    assert "".join(token.text for token in of_class(page, "token")) == rf"{MARKUP}\x1b[2J 鲸🐋<|endoftext|>"
    shown = name.replace("\x1b", r"\x1b")
    assert shown in page.findtext(".//title") and shown in of_class(page, "origin")[0].text
    assert [
        each.tag for each in page.iter() if each.tag == "script" or {"src", "href"} & {*each.attrib}
    ] == []
    # The mask is 260 pixels wide, and the trained queries fill its lower triangle.
    colours = {
        colour: pixels
        for pixels, colour in Image.open(tmp_path / "page.png").convert("RGB").getcolors(1 << 24)
    }
    assert colours[0x12, 0x91, 0x5A] == pytest.approx(260 * 260 / 2, rel=0.2)
