"""The data package's files import each other one way only."""

import ast
from graphlib import TopologicalSorter
from pathlib import Path

import torchsvm.data

ROOT = Path(torchsvm.data.__file__).parents[2]


def imported(path):
    for node in ast.walk(ast.parse(path.read_text())):
        if isinstance(node, ast.ImportFrom):
            yield node.module
            yield from (f"{node.module}.{alias.name}" for alias in node.names)


def test_no_files_import_each_other_in_a_circle():
    graph = {
        ".".join(path.relative_to(ROOT).with_suffix("").parts).removesuffix(".__init__"): set(
            imported(path)
        )
        for path in ROOT.glob("torchsvm/data/**/*.py")
    }
    order = list(TopologicalSorter(graph).static_order())  # raises on a circle
    assert order.index("torchsvm.data.table.encoder") < order.index("torchsvm.data.schema")


def test_pickles_find_the_schema_under_its_released_names():
    assert torchsvm.data.Schema.__module__ == "torchsvm.data.schema"
    assert torchsvm.data.Column.__module__ == "torchsvm.data.schema"
