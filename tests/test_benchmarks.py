"""The benchmarks' entry point, and the commands that the docs give for it."""

import re
import runpy
import shlex
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]
FOLDER = ROOT / "scripts/benchmarks"
DOCUMENTED = sorted(
    {
        line
        for page in ROOT.glob("docs/*.md")
        for line in re.findall(r"python scripts/benchmarks (\w[^`\n]*)", page.read_text())
    }
)


@pytest.mark.parametrize("line", DOCUMENTED)
def test_a_documented_command_imports_and_takes_its_options(line, monkeypatch):
    words, calls = shlex.split(line), []
    folders = [str(folder) for folder in (FOLDER, ROOT / "scripts")]
    monkeypatch.setattr(sys, "path", folders + sys.path)
    monkeypatch.setattr(sys, "argv", [str(FOLDER), *words])
    monkeypatch.setattr(f"{words[0].replace('-', '_')}.run", calls.append)
    runpy.run_path(str(FOLDER), run_name="__main__")
    assert len(calls) == 1
