"""Rewrites the manual's tables and charts from the JSON files in benchmarks/results."""

import re
from pathlib import Path

from benchmarks.tables import BLOCKS, load

DOCS = Path(__file__).parents[1] / "docs"
PAGES = [DOCS / f"{name}.md" for name in ("performance", "times_gpu", "times_cpu")]


def rewritten(page: str) -> str:
    """With what stands between `<!-- BLOCK of FILE -->` and `<!-- end -->` made anew."""
    return re.sub(
        r"(<!-- (\w+) of ([\w-]+) -->\n).*?(<!-- end -->)",
        lambda found: f"{found[1]}\n{BLOCKS[found[2]](found[3])}\n\n{found[4]}",
        page,
        flags=re.DOTALL,
    )


def main() -> None:
    from benchmarks import charts

    for page in PAGES:
        page.write_text(rewritten(page.read_text(encoding="utf-8")), encoding="utf-8")
    charts.draw_epochs(load("h100-epochs"), DOCS / "epochs.svg")
    charts.draw_layers(load("h100"), DOCS / "layers.svg")
    charts.draw_sweep(load("h100-sweep"), DOCS / "sweep.svg")


if __name__ == "__main__":
    main()
