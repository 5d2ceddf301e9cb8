"""The docstrings' examples, the manual's, and the example scripts all run."""

import doctest
import importlib
import re
import runpy
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]
PAGES = [
    "README.md",
    *(f"docs/{page}.md" for page in ("capture", "graph", "layers", "loader", "messages")),
    *(f"docs/{page}.md" for page in ("migrating", "ops", "pyg", "sampling")),
]
MODULES = [
    ".".join(path.relative_to(ROOT).with_suffix("").parts)
    for path in sorted((ROOT / "gnnlayers").rglob("*.py"))
    if ">>>" in path.read_text()
]


@pytest.mark.parametrize("name", MODULES)
def test_docstring_examples(name):
    module = importlib.import_module(name)
    failed, attempted = doctest.testmod(
        module, extraglobs={"torch": importlib.import_module("torch")}
    )
    assert attempted
    assert not failed


@pytest.mark.parametrize("page", PAGES)
def test_the_manuals_examples(page):
    blocks = re.findall(r"```python\n(.*?)```", (ROOT / page).read_text(), re.DOTALL)
    assert blocks
    for block in blocks:
        exec(block, {})


@pytest.mark.parametrize(
    "page", [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))], ids=lambda page: page.name
)
def test_the_manuals_links_lead_somewhere(page):
    for path, anchor in re.findall(r"\]\(([^):#]*)#?([^):]*)\)", page.read_text()):
        target = page.parent / path if path else page
        assert target.exists()
        if anchor:
            titles = re.findall(r"(?m)^#+ (.*)", target.read_text().lower())
            assert anchor in [re.sub(r"[^\w -]", "", title).replace(" ", "-") for title in titles]


def last_number(example, capsys):
    runpy.run_path(str(ROOT / f"examples/{example}.py"), run_name="__main__")
    return float(capsys.readouterr().out.split()[-1])


@pytest.mark.parametrize("example", ["train_rgcn", "heterogeneous", "recommender", "timed_tables"])
def test_an_example_learns(example, capsys):
    assert last_number(example, capsys) > 0.9


@pytest.mark.parametrize(
    "example", ["accelerate_model", "op_calls", "custom_layer", "small_graphs"]
)
def test_an_example_agrees_with_what_it_replaces(example, capsys):
    assert last_number(example, capsys) < 1e-4


@pytest.mark.filterwarnings("ignore:::lightning")
def test_the_nbfnet_example_finds_a_true_answer_and_paths_to_it(capsys, monkeypatch):
    monkeypatch.setattr(sys, "argv", ["explain_nbfnet.py", "--epochs=1"])
    runpy.run_path(str(ROOT / "examples/explain_nbfnet.py"), run_name="__main__")
    printed = capsys.readouterr().out
    source = re.search(r"\((\w+), \w+, \?\)", printed)[1]
    answer, path = re.search(r"(\w+) \(a held-out answer\)\n +\S+ (.*)", printed).groups()
    assert path.startswith(f"{source} -[")
    assert path.endswith(f"]-> {answer}")
