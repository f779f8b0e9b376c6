"""The examples in the README and the docs run as they are written."""

import re
import shlex
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parent.parent
PAGES = {page: page.read_text() for page in [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]}


def blocks(language):
    return [block for text in PAGES.values() for block in re.findall(rf"```{language}\n(.*?)```", text, re.DOTALL)]


@pytest.mark.parametrize("code", blocks("python"), ids=lambda code: f"{len(code)} characters")
def test_python_example(code):
    assert subprocess.run([sys.executable, "-c", code], check=False).returncode == 0


@pytest.mark.parametrize("line", re.findall(r"^unigemm (?:run -|explain ).*", "".join(blocks("sh")), re.MULTILINE))
def test_command(line):
    assert subprocess.run([sys.executable, "-m", *shlex.split(line)], check=False).returncode == 0


def test_links_lead_somewhere():
    links = [(page, link) for page, text in PAGES.items() for link in re.findall(r"\]\(([^)#:]+)[)#]", text)]
    assert [link for page, link in links if not (page.parent / link).exists()] == []
