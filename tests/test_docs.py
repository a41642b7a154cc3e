"""Runs each page's ``python`` blocks and the ``torchsvm`` lines of its ``console`` blocks."""

import inspect
import re
import shlex
from dataclasses import fields
from pathlib import Path

import pytest

import torchsvm
from torchsvm.cli import main
from torchsvm.settings import Settings

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]
BLOCK = re.compile(r"^```(python|console)\n(.*?)^```", re.MULTILINE | re.DOTALL)


@pytest.mark.parametrize(
    "page", [page for page in PAGES if BLOCK.search(page.read_text())], ids=lambda page: page.name
)
def test_examples_run(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    names = {"__name__": "example"}
    for kind, text in BLOCK.findall(page.read_text()):
        if kind == "python":
            exec(compile(text, str(page), "exec"), names)
            continue
        for line in text.splitlines():
            assert line.startswith("$ torchsvm ")
            main(shlex.split(line)[2:])


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    for file, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text()):
        target = page.parent / file if file else page
        assert target.exists()
        if anchor:
            headings = re.findall(r"^#+ (.*)", target.read_text(), re.MULTILINE)
            assert anchor in [heading.lower().replace(" ", "-") for heading in headings]


def test_the_reference_and_the_estimator_have_every_option():
    reference = (ROOT / "docs/reference.md").read_text()
    arguments = inspect.signature(torchsvm.SVC).parameters
    others = {"task", "nu", "epsilon", "scale_target", "penalty", "intercept_scaling"}
    for option in fields(Settings):
        assert f"`{option.name}`" in reference
        assert option.name in others or arguments[option.name].default == option.default
    assert all(f"`{name}`" in reference for name in torchsvm.__all__)
