"""The docstrings' examples, the manual's, and the example scripts all run."""

import argparse
import doctest
import importlib
import re
import runpy
import sys

import pytest

from manual import PAGES, ROOT, blocks, commands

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


@pytest.mark.filterwarnings("ignore:::lightning")
@pytest.mark.parametrize(
    "block",
    [pytest.param(block, id=page.name) for page in PAGES for block in blocks(page, "python")],
)
def test_the_manuals_examples(block, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    exec(block, {})


def test_the_manuals_benchmarks_take_their_arguments(monkeypatch):
    parse = argparse.ArgumentParser.parse_args
    monkeypatch.setattr(argparse.ArgumentParser, "parse_args", lambda p: sys.exit(parse(p)))
    monkeypatch.setattr(sys, "path", [*sys.path, str(ROOT)])
    lines = [w[w.index("-m") + 1 :] for page in PAGES for w in commands(page) if "python" in w]
    assert lines
    for words in lines:
        monkeypatch.setattr(sys, "argv", words)
        with pytest.raises(SystemExit) as stop:
            runpy.run_module(words[0], run_name="__main__")
        assert isinstance(stop.value.code, argparse.Namespace), words


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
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
