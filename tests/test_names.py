"""A name in the source means one thing."""

import ast
from collections import Counter
from pathlib import Path

import rooftile


def test_no_two_classes_share_a_name():
    modules = [ast.parse(path.read_text()) for path in Path(rooftile.__file__).parent.rglob("*.py")]
    names = Counter(x.name for module in modules for x in module.body if isinstance(x, ast.ClassDef))
    assert len(names) > 300 and not [name for name, count in names.items() if count > 1]
