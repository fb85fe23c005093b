"""A name means one thing in the source."""

import ast
from collections import Counter

from tests.support.data import ROOT


def test_no_two_classes_share_a_name():
    files = [*ROOT.glob("client/**/*.py"), *ROOT.glob("server/**/*.py")]
    trees = [ast.parse(file.read_bytes()) for file in files if "_pb2" not in file.name]
    names = Counter(node.name for tree in trees for node in ast.walk(tree) if isinstance(node, ast.ClassDef))
    assert names["BatchDataset"] == 1
    assert [name for name, count in names.items() if count > 1] == []
