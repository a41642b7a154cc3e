"""YAML as people mean it. Left to itself, it drops a repeated key and reads ``no`` as false."""

import re
from collections.abc import Collection, Mapping

import yaml

TEXT, NULL = "tag:yaml.org,2002:str", "tag:yaml.org,2002:null"
POSITION = re.compile(r"0|-?[1-9]\d*")  # a column may be given by its place
# These hold labels, column names or cells of the user's own data.
WORD_OPTIONS = (
    "model.class_weight",
    *(f"data.{name}" for name in ("target", "id", "weight", "group", "sheet", "missing")),
    *(f"data.{name}" for name in ("categorical", "numeric", "ignore", "text", "image")),
)


def as_meant(text: str | bytes, choices: Mapping[str, Collection[str]], option: str = "") -> str:
    """A config, or the value of `option`, with words kept as written and `choices` in lower case.

    Raises `yaml.YAMLError` for bad syntax and for an option that is set twice.
    """
    root = yaml.compose(text, yaml.SafeLoader)
    if root is None:
        return "{}"
    seen: dict[str, yaml.Node] = {}
    visited: set[int] = set()  # an alias may contain itself

    def visit(node: yaml.Node, path: str) -> None:
        if isinstance(node, yaml.ScalarNode):
            if node.value.lower() in choices.get(path, ()):
                node.value = node.value.lower()
            elif path in WORD_OPTIONS and node.tag != NULL and not POSITION.fullmatch(node.value):
                node.tag = TEXT
            return
        if id(node) in visited:
            return
        visited.add(id(node))
        for place, item in enumerate(node.value):
            key, value = item if isinstance(node, yaml.MappingNode) else (None, item)
            if path in WORD_OPTIONS and isinstance(key or value, yaml.ScalarNode):
                (key or value).tag = TEXT
            name = f"{path}.{place if key is None else key.value}".removeprefix(".")
            if key is not None and seen.setdefault(name, key) is not key:
                lines = f"lines {seen[name].start_mark.line + 1} and {key.start_mark.line + 1}"
                raise yaml.YAMLError(f"{name} is set twice, on {lines}")
            visit(value, name)

    visit(root, option)
    return yaml.serialize(root, allow_unicode=True)
