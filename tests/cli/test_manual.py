"""The snippets in the README and under docs/ work as they are printed."""

import re
import shlex

import pytest
from commands import ROOT, on_the_cpu, python, quick_python

from superneurons._cli.main import _parser

PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]


def snippets(page, language):
    return re.findall(rf"```{language}\n(.*?)```", page.read_text("utf-8"), re.DOTALL)


@pytest.mark.parametrize(
    "page", [page for page in PAGES if snippets(page, "python")], ids=lambda page: page.name
)
def test_a_pages_python_snippets_run_as_one_program(page, tmp_path):
    (script := tmp_path / "snippets.py").write_text("\n".join(snippets(page, "python")), "utf-8")
    if page.name == "README.md":
        # Its budget has to hold all that a new process does.
        result = python(script, cwd=tmp_path, env=on_the_cpu())
        assert re.search(r"^(offloaded|recomputed) ", result.stdout, re.MULTILINE)
    else:
        result = quick_python(script, cwd=tmp_path)
    assert "Traceback" not in result.stderr


def test_our_commands_parse_and_their_examples_exist():
    lines = "".join(snippet for page in PAGES for snippet in snippets(page, "sh"))
    commands = [
        shlex.split(each, comments=True) for each in re.findall(r"(?m)(?:^|-m )superneurons (.*)", lines)
    ]
    assert len(commands) >= 5
    for words in commands:
        assert _parser().parse_args(words).command == words[0]
        assert all((ROOT / word).exists() for word in words if word.startswith("examples/"))
