"""MkDocs hooks. They add the README and the other files outside docs, and show doctests as code."""

import re
from pathlib import Path
from typing import Any

from markdown import Extension, Markdown
from markdown.preprocessors import Preprocessor
from mkdocs.plugins import event_priority
from mkdocs.structure.files import File

_ROOT = Path(__file__).parents[1]
_OUTSIDE = re.compile(r"\]\(\.\./([^)]+)\)")

_DOCTEST = re.compile(r"^>>> .*(\n.+)*", re.MULTILINE)


class _Doctests(Extension, Preprocessor):
    def extendMarkdown(self, md: Markdown) -> None:
        md.preprocessors.register(self, "doctests", 100)  # before the fences are read

    def run(self, lines: list[str]) -> list[str]:
        return _DOCTEST.sub(r"```pycon\n\g<0>\n```", "\n".join(lines)).split("\n")


@event_priority(100)  # before mkdocstrings copies the extensions
def on_config(config: Any) -> None:
    config.markdown_extensions.append(_Doctests())


def _page_of(path: str) -> str:
    return f"source/{Path(path).with_suffix('.md').as_posix()}"


def on_files(files: Any, config: Any) -> None:
    readme = (_ROOT / "README.md").read_text(encoding="utf-8")
    # As if it lay in docs.
    readme = re.sub(r"\]\((?!\w+:|#)", "](../", readme).replace("](../docs/", "](")
    files.append(File.generated(config, "index.md", content=readme))
    pages = [file.content_string for file in files.documentation_pages()]
    for path in sorted({path for page in pages for path in _OUTSIDE.findall(page)}):
        text = (_ROOT / path).read_text(encoding="utf-8")
        if not path.endswith(".md"):
            text = f"# `{path}`\n\n```{Path(path).suffix[1:]}\n{text}```\n"
        files.append(File.generated(config, _page_of(path), content=text))


def on_page_markdown(markdown: str, **_: Any) -> str:
    return _OUTSIDE.sub(lambda link: f"]({_page_of(link[1])})", markdown)
