"""The manual's charts, from what the benchmark and the sweep wrote."""

import re
from pathlib import Path
from typing import Any

from matplotlib import rc_context
from matplotlib.figure import Figure

from benchmarks.epochs.scores import ALONE, speed_up
from benchmarks.harness import OURS
from benchmarks.timing import rounded

_COLORS = {"PyG": "#b8bcc2", OURS: "#1f6fb2"}
_SHOWN = (
    r"(RGCNConv (fb15k237|wn18rr|mag) 128|(GCN|SAGE|GAT|GATv2|Transformer)Conv arxiv[ \dx]+"
    r"|(SAGE|GAT)Conv minibatch.*|HGTConv.*)"
)


def _save(figure: Figure, path: Path) -> None:
    for axes in figure.axes:
        axes.spines[["top", "right"]].set_visible(False)
    # Text stays text, and the same figures give the same file.
    with rc_context({"svg.fonttype": "none", "svg.hashsalt": OURS}):
        figure.savefig(path, metadata={"Date": None})


def draw_epochs(report: dict[str, Any], path: Path) -> None:
    """Each model's speed-up over the better of eager and compiled PyG."""
    models = sorted(report["models"], key=speed_up)
    figure = Figure((8, 0.42 * len(models) + 1.3), layout="constrained")
    axes = figure.subplots()
    ways = {
        OURS: (0.2, _COLORS[OURS], "accelerate, the loader and capture"),
        ALONE: (-0.2, "#9cc3e4", "accelerate alone"),
    }
    for way, (offset, color, label) in ways.items():
        places = [row + offset for row in range(len(models))]
        bars = axes.barh(
            places, [speed_up(row, way) for row in models], 0.4, color=color, label=label
        )
        axes.bar_label(bars, fmt="%.1f", padding=3, fontsize=8, backgroundcolor="white", zorder=0.5)
    axes.axvline(1, color="#555555", linewidth=0.8, zorder=0)
    axes.set_yticks(range(len(models)), [f"{row['model']}: {row['data']}" for row in models])
    axes.set(
        xlabel="Speed-up over the better of eager and compiled PyG", ylim=(-0.6, len(models) - 0.4)
    )
    axes.margins(x=0.08)
    axes.legend(loc="lower right", frameon=False)
    figure.suptitle(f"An epoch of training on an {report['device']}")
    _save(figure, path)


def draw_layers(report: dict[str, Any], path: Path) -> None:
    """Each layer's time and memory as a share of eager PyG's."""
    cases = [case for case in report["cases"] if re.fullmatch(_SHOWN, case["case"])][::-1]
    figure = Figure((9, 0.36 * len(cases) + 1.2), layout="constrained")
    figure.suptitle(f"Forward and backward on an {report['device']}, as a share of eager PyG's")
    panels = ("ms", "Time, ms"), ("peak_mib", "Peak memory, MiB")
    for axes, (key, title) in zip(figure.subplots(1, 2, sharey=True), panels, strict=True):
        for offset, (contender, color) in zip((0.2, -0.2), _COLORS.items(), strict=True):
            values = [case["results"][contender][key] for case in cases]
            shares = [
                v / case["results"]["PyG"][key] for v, case in zip(values, cases, strict=True)
            ]
            places = [row + offset for row in range(len(cases))]
            bars = axes.barh(places, shares, 0.4, color=color, label=contender)
            labels = [rounded(value) for value in values]
            axes.bar_label(bars, labels, padding=3, fontsize=8)
        axes.set(title=title, xlim=(0, 1.2), xticks=[], ylim=(-0.6, len(cases) - 0.4))
        axes.set_yticks(range(len(cases)), [case["case"] for case in cases])
        axes.spines["bottom"].set_visible(False)
    figure.legend(
        *figure.axes[0].get_legend_handles_labels(),
        loc="outside lower center",
        ncols=2,
        frameon=False,
    )
    _save(figure, path)


def draw_sweep(report: dict[str, Any], path: Path) -> None:
    """For each graph, the range and the median of the speed-ups at each width."""
    points = [point for point in report["points"] if "pyg_ms" in point and point["heads"] == 1]
    graphs = list(dict.fromkeys(point["graph"] for point in points))
    widths = sorted({point["channels"] for point in points})
    figure = Figure((11, 3.2), layout="constrained")
    for axes, graph in zip(
        figure.subplots(1, len(graphs), sharey=True, squeeze=False)[0], graphs, strict=True
    ):
        speed_ups = [
            [p["pyg_ms"] / p["ms"] for p in points if (p["graph"], p["channels"]) == (graph, width)]
            for width in widths
        ]
        axes.boxplot(speed_ups, whis=(0, 100), showcaps=False, medianprops={"color": _COLORS[OURS]})
        axes.axhline(1, color="#c0392b", linewidth=0.8)
        axes.set(title=graph.split("/")[0], yscale="log")
        axes.set_xticklabels(map(str, widths), rotation=90)
    figure.supxlabel("Width. A box covers all layers, and its whiskers their extremes.", size=10)
    figure.axes[0].set_ylabel("Speed-up over eager PyG")
    _save(figure, path)
