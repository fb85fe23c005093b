"""Run the `batchwell` command in this process, and read what it shows."""

import contextlib
import io
import os
import re
import sys
from html.parser import HTMLParser
from typing import NamedTuple
from unittest import mock
from xml.etree.ElementTree import TreeBuilder

from batchwell_server.cli.app import main


class Result(NamedTuple):
    status: int
    out: str
    err: str


def run(*arguments, env=None, **flags):
    """`max_length=8` stands for `--max-length 8`, and a list for a flag that is repeated."""
    words = [*arguments]
    for name, values in flags.items():
        for value in values if isinstance(values, list) else [values]:
            words += [f"--{name.replace('_', '-')}", value]
    out, err, status = io.StringIO(), io.StringIO(), 0
    plain = {
        name: value for name, value in os.environ.items() if not re.match("BATCHWELL_|.*COLOR|TTY_", name)
    }
    with (
        mock.patch.object(sys, "argv", ["batchwell", *map(str, words)]),
        mock.patch.dict(os.environ, plain | {"COLUMNS": "2000"} | (env or {}), clear=True),
        contextlib.redirect_stdout(out),
        contextlib.redirect_stderr(err),
    ):
        try:
            main()
        except SystemExit as end:
            status = 1 if isinstance(end.code, str) else end.code
            err.write(end.code if isinstance(end.code, str) else "")
    return Result(status, out.getvalue(), err.getvalue())


def output(*arguments, **flags):
    result = run(*arguments, **flags)
    assert result.status == 0, result.err
    return result.out


def blocks(out):
    """The text of each example and reference of a preview in the terminal, with its line breaks."""
    found = re.findall(r"^╭ .*\n((?:│ .*\n)+)", out, re.MULTILINE)
    return ["".join(line[2:] for line in block.splitlines()).replace("↵", "\n") for block in found]


def parse_page(html):
    """The page as an ElementTree element."""
    builder, void = TreeBuilder(), ("meta", "br", "input")

    class Parser(HTMLParser):
        def handle_starttag(self, tag, attributes):
            builder.start(tag, dict(attributes))
            if tag in void:
                builder.end(tag)

        def handle_endtag(self, tag):
            builder.end(tag)

        def handle_data(self, data):
            builder.data(data)

    Parser().feed(html)
    return builder.close()


def of_class(element, name):
    return [each for each in element.iter() if name in each.get("class", "").split()]
