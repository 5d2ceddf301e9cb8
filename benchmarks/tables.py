"""The manual's tables, each made from a JSON file of benchmarks/results."""

import json
import re
import statistics
from collections.abc import Callable, Iterable
from functools import partial
from pathlib import Path
from typing import Any

from benchmarks.epochs.scores import ALONE, best_peer, mean_speed_up, speed_up
from benchmarks.goals import NEAR, goal_ms
from benchmarks.harness import OURS
from benchmarks.timing import rounded

RESULTS = Path(__file__).parent / "results"

Case = dict[str, Any]

_CLOSE = 0.95  # of PyG's speed; a point below it is a cliff


def load(name: str) -> dict[str, Any]:
    return json.loads((RESULTS / f"{name}.json").read_text())


def _table(header: list[str], rows: Iterable[list[str]]) -> str:
    rule = ["---", *["--:"] * (len(header) - 1)]
    return "\n".join(f"| {' | '.join(cells)} |" for cells in (header, rule, *rows))


def _time_and_memory(result: dict[str, Any] | None) -> str:
    if result is None:
        return ""
    if "failed" in result:
        return "out of memory" if "memory" in result["failed"] else "fails"
    return f"{rounded(result['ms'])} [{result['peak_mib']:,.0f}]"


def _fastest_peer(case: Case) -> tuple[str, dict[str, Any] | None]:
    peers = [item for item in case["results"].items() if not item[0].startswith(OURS)]
    return min(peers, key=lambda peer: peer[1].get("ms", float("inf")), default=("", None))


def _row(case: Case) -> list[str]:
    ours, (name, peer) = case["results"][OURS], _fastest_peer(case)
    goal = rounded(case["goal_ms"])
    return [
        case["case"],
        _time_and_memory(ours),
        f"{case['floor_ms'] / ours['ms']:.0%}",
        f"**{goal}**" if goal and ours["ms"] > NEAR * case["goal_ms"] else goal,
        name,
        _time_and_memory(peer),
        f"{peer['ms'] / ours['ms']:.1f}" if peer and "ms" in peer else "",
    ]


def _kind(case: Case) -> str:
    if case["case"].endswith(" step"):
        return "steps"
    if case["case"].endswith(", a batch"):
        return "batches"
    if case["case"].endswith(", accelerated"):
        return "accelerated"
    return "layers" if re.match(r"\w+(Conv|Linear)", case["case"]) else "ops"


def _cases_of(name: str, kind: str) -> list[Case]:
    return [case for case in load(name)["cases"] if _kind(case) == kind]


def _cases(name: str, kind: str) -> str:
    header = ["Case", OURS, "Floor", "Goal", "Fastest peer", "Its time", "Speed-up"]
    cases = _cases_of(name, kind)
    rows = [_row(case) for case in cases]
    if kind == "layers":
        header.append("`Graph`, MiB")
        for row, case in zip(rows, cases, strict=True):
            row.append(f"{case['graph_mib']:,.0f}" if "graph_mib" in case else "")
    return _table(header, rows)


def _strongest(name: str) -> str:
    """Of the layers, over the peers of the same run and those that were timed apart."""
    apart, rows = load(f"{name}-peers"), []
    for case in _cases_of(name, "layers"):
        ours, title = case["results"][OURS]["ms"], case["case"]
        case["results"] |= {
            f"{by} †": {"ms": own[title]} for by, own in apart.items() if title in own
        }
        best, peer = _fastest_peer(case)
        if peer and "ms" in peer and "," not in title:  # a variant has not met the other libraries
            rows.append([title, best, f"{peer['ms'] / ours:.1f}"])
    return _table(["Layer, graph and width", "Strongest peer", "Speed-up"], rows)


def _peers(name: str) -> str:
    rows = (
        [case, peer, rounded(ms)] for peer, own in load(name).items() for case, ms in own.items()
    )
    return _table(["Case", "Peer", "Its time"], rows)


def _epochs(name: str) -> str:
    models = load(name)["models"]
    rows = [
        [
            f"{row['model']}: {row['data']}",
            f"{speed_up(row, ALONE):.1f}",
            f"{speed_up(row):.1f}",
            f"{row['results'][ALONE]['peak_mib'] / best_peer(row, 'peak_mib'):.2f}",
            f"{row['results'][OURS]['peak_mib'] / best_peer(row, 'peak_mib'):.2f}",
        ]
        for row in models
    ]
    means = [f"**{mean_speed_up(models, way):.1f}**" for way in (ALONE, OURS)]
    header = (
        "Speed-up, `accelerate` alone",
        "With the loader and `capture`",
        "Memory, alone",
        "With them",
    )
    return _table(["Model and data", *header], [*rows, ["Geometric mean", *means, "", ""]])


def _epoch_times(name: str) -> str:
    models = load(name)["models"]
    rows = ([row["model"], *map(_time_and_memory, row["results"].values())] for row in models)
    return _table(["Model", *models[0]["results"]], rows)


def _with_goals(machine: str) -> dict[str, Case]:
    """By their names, from all runs whose files begin with that machine's."""
    kind, found = "cpu" if machine == "cpu" else "cuda", {}
    for report in (load(path.stem) for path in sorted(RESULTS.glob(f"{machine}*.json"))):
        for case in report.get("cases", ()):
            if "results" in case and (goal := goal_ms(case, kind, report["device"])):
                found[case["case"]] = case | {"goal_ms": goal}
    return found


def _machine(name: str) -> str:
    report = load(name)
    rates = dict(report["ceilings"])
    copy = f"a copy moves {rates.pop('bandwidth') / 1e9:,.0f} GB/s"
    products = ", ".join(
        f"{rounded(rate / 1e12)} TFLOP/s in {kind}" for kind, rate in rates.items()
    )
    gaps = [c["results"][OURS]["ms"] / c["goal_ms"] for c in _with_goals(name).values()]
    return (
        f"{report['device']}, torch {report['torch']}, PyG {report['torch-geometric']}.\n"
        f"There, {copy}, and a dense product runs at {products}.\n"
        f"{sum(gap <= NEAR for gap in gaps)} of the {len(gaps)} cases on this page that have a "
        f"goal are within {NEAR - 1:.0%} of it."
    )


def _steps(name: str) -> str:
    cases = _cases_of(name, "steps")
    names = list(dict.fromkeys(name for case in cases for name in case["results"]))
    rows = (
        [
            case["case"].removesuffix(" step"),
            *(_time_and_memory(case["results"].get(n)) for n in names),
        ]
        for case in cases
    )
    return _table(["Model", *names], rows)


def _batches(name: str) -> str:
    """Without memory, since a replay allocates none."""
    cases = _cases_of(name, "batches")
    names = list(dict.fromkeys(name for case in cases for name in case["results"]))
    rows = (
        [
            case["case"].removesuffix(", a batch"),
            *(rounded(case["results"].get(n, {}).get("ms")) for n in names),
            f"{_speed_up(case):.1f}",
        ]
        for case in cases
    )
    return _table(["Model and batch size", *names, "Speed-up"], rows)


def _speed_up(case: Case) -> float:
    return case["results"]["PyG"]["ms"] / case["results"][OURS]["ms"]


def _beside_pyg(case: Case) -> list[str]:
    times = [_time_and_memory(case["results"][name]) for name in (OURS, "PyG")]
    return [*times, f"{_speed_up(case):.1f}"]


def _messages(name: str) -> str:
    """Each layer on the first graph, and its speed-ups on the others."""
    layers: dict[str, list[Case]] = {}
    for case in _cases_of(name, "accelerated"):
        if "schema" not in case["case"]:
            layers.setdefault(case["case"].split()[0], []).append(case)
    graphs = [case["case"].split()[1] for case in next(iter(layers.values()))]
    rows = (
        [layer, *_beside_pyg(first), *(f"{_speed_up(case):.2f}" for case in others)]
        for layer, (first, *others) in layers.items()
    )
    return _table(["Layer", OURS, "PyG", *(f"Speed-up, {graph}" for graph in graphs)], rows)


def _schemas(name: str) -> str:
    rows = (
        [case["case"].removesuffix(" schema, accelerated"), *_beside_pyg(case)]
        for case in _cases_of(name, "accelerated")
        if "schema" in case["case"]
    )
    return _table(["Model and schema", OURS, "PyG", "Speed-up"], rows)


def _sampling(name: str) -> str:
    rows = (
        [
            case["case"].partition(", ")[2].capitalize() or "Plain",
            *(rounded(case["results"].get(each, {}).get("ms")) for each in (OURS, "plain")),
        ]
        for case in load(name)["cases"]
        if case["case"].startswith("NeighborLoader")
    )
    return _table(["Batch", "ms", "A plain one of as many edges"], rows)


def _scatter(name: str) -> str:
    names = OURS, f"{OURS} with its sort", "torch"
    rows = (
        [case["case"], *(_time_and_memory(case["results"][each]) for each in names)]
        for case in load(name)["cases"]
        if case["case"].startswith("scatter")
    )
    return _table(["Case", "On a cached index", "With its sort", "`scatter_reduce`"], rows)


def _convs(name: str) -> str:
    rows = (
        [
            row["layer"],
            ", ".join(row["route"]) or "PyG's code",
            rounded(row["ms"]),
            rounded(row.get("pyg_ms")),
            f"{row['pyg_ms'] / row['ms']:.1f}" if "pyg_ms" in row else "",
        ]
        for row in load(name)["layers"]
    )
    return _table(["Layer", "Route", OURS, "PyG", "Speed-up"], rows)


def _counters(name: str) -> str:
    """Of the cases that miss their goal."""
    timed = _with_goals(name.removesuffix("-counters"))
    ms = {title: case["results"][OURS]["ms"] for title, case in timed.items()}

    def row(case: Case) -> list[str]:
        title, longest = case["case"], case["longest"]
        return [
            title.removesuffix(", accelerated"),
            rounded(ms[title]),
            rounded(timed[title]["goal_ms"]),
            rounded(case["ms"]),
            f"{case['launches']:.0f}",
            f"`{longest['name']}`, {longest['ms'] / case['ms']:.0%}",
            f"{longest['memory_tb_s']:.1f}",
            f"{longest['l2_tb_s']:.1f}",
            f"{longest['issuing']:.0%}",
        ]

    header = "Goal", "GPU busy", "Launches", "Longest kernel", "Memory, TB/s", "L2, TB/s", "Issuing"
    short = {title for title, case in timed.items() if ms[title] > NEAR * case["goal_ms"]}
    rows = [row(case) for case in load(name)["cases"] if case["case"] in short]
    return _table(["Case", "Time", *header], rows)


def _grid(rows: list[dict[str, Any]], cell: Callable[[list[dict[str, Any]]], str]) -> str:
    """A row for each layer, and a column for each graph."""
    layers, graphs = (list(dict.fromkeys(row[key] for row in rows)) for key in ("layer", "graph"))
    lines = (
        [
            layer,
            *(cell([r for r in rows if (r["layer"], r["graph"]) == (layer, g)]) for g in graphs),
        ]
        for layer in layers
    )
    return _table(["Layer", *(graph.split("/")[0] for graph in graphs)], lines)


def _speed_ups(points: list[dict[str, Any]]) -> str:
    found = [point["pyg_ms"] / point["ms"] for point in points if "pyg_ms" in point]
    if not found:
        return ""
    least = f"{min(found):.1f}" if min(found) >= 1 else f"**{min(found):.2f}**"
    return f"{least} / {statistics.median(found):.1f}"


def _sweep(name: str) -> str:
    report = load(name)
    points = [point for point in report["points"] if "pyg_ms" in point]
    firsts = [point for point in points if "first_ms" in point]
    wins = sum(point["ms"] <= point["pyg_ms"] for point in points)
    losses = sum(_CLOSE * point["ms"] > point["pyg_ms"] for point in points)
    quick = sum(p["first_ms"] <= p["pyg_ms"] + report["build_csr_ms"][p["graph"]] for p in firsts)
    return (
        f"{_grid(points, _speed_ups)}\n\nPyG ran at {len(points):,} of "
        f"{len(report['points']):,} points, and gnnlayers is at least as fast at {wins:,} of\n"
        f"those. At {losses:,} it is below {_CLOSE} of PyG's speed. "
        "A first call takes at most PyG's time plus that of `prepare()` at "
        f"{quick:,} of {len(firsts):,}."
    )


def _growth(name: str) -> str:
    return _grid(load(name)["growth"], lambda rows: "{time:.1f} [{memory:.1f}]".format(**rows[0]))


BLOCKS: dict[str, Callable[[str], str]] = {
    "epochs": _epochs,
    "epoch_times": _epoch_times,
    "strongest": _strongest,
    "peers": _peers,
    "machine": _machine,
    "layers": partial(_cases, kind="layers"),
    "ops": partial(_cases, kind="ops"),
    "steps": _steps,
    "batches": _batches,
    "messages": _messages,
    "schemas": _schemas,
    "sampling": _sampling,
    "scatter": _scatter,
    "convs": _convs,
    "counters": _counters,
    "sweep": _sweep,
    "growth": _growth,
}
