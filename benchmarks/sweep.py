"""Looks for cliffs: times layers beside PyG's over widths, heads, dtypes and graphs.

They are those that gnnlayers has, those whose messages `accelerate` fuses, and two typed models.

python -m benchmarks.sweep --files graph.npz triples.txt
"""

import argparse
import copy
import itertools
import json
import math
import re
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import torch
import torch_geometric.nn
from torch import Tensor
from torch.utils._pytree import tree_leaves

import gnnlayers
from benchmarks import inputs, machine
from benchmarks.cases.accelerated import MESSAGE_LAYERS, further_arguments
from benchmarks.harness import Step, error_of, training_step
from benchmarks.inputs import TypedEdges
from benchmarks.timing import in_turn, once, peak_mib, times
from gnnlayers import Graph

_WIDTHS = 1, 7, 16, 33, 64, 100, 256, 512
_HEADS = (8, 1), (8, 8), (3, 33), (4, 64), (16, 32)  # heads and channels; each width is one head
_ATTENDING = "GATConv", "GATv2Conv", "TransformerConv", "RGATConv", "HGTConv"
_LAYERS = "GCNConv", "SAGEConv", "GINConv", "GINEConv", "RGCNConv", *_ATTENDING, "HeteroLinear"
_TYPED = "RGCNConv", "RGATConv"
_HETERO = "HeteroSAGE", "HeteroGAT"
_IN_FOUR_PARTS = "CosineAttention", "PNAConv"  # heads or towers, which have to divide the width
_KINDS = 4  # of a typed model's relations and HeteroLinear's rows, which PyG loops over
_CLEAR_WIN = 3  # PyG is run only twice if it takes so many times as long


class Point(NamedTuple):
    layer: str
    heads: int
    channels: int
    dtype: str

    def __str__(self) -> str:
        return f"{self.layer} {self.heads}x{self.channels} {self.dtype}"


def _stock(point: Point, relations: int) -> Any:
    name, heads, channels, _ = point
    width, pyg = heads * channels, torch_geometric.nn
    kinds = [("n", f"r{number}", "n") for number in range(_KINDS)]
    if name in MESSAGE_LAYERS:
        return MESSAGE_LAYERS[name][0](width)
    if name in _HETERO:
        conv = getattr(pyg, f"{name.removeprefix('Hetero')}Conv")
        return pyg.HeteroConv({kind: conv(width, width) for kind in kinds})
    if name in ("GINConv", "GINEConv"):
        return getattr(pyg, name)(torch.nn.Linear(width, width))
    if name == "HGTConv":
        return pyg.HGTConv(width, width, (["n"], kinds), heads)
    extra = [relations] if name in _TYPED else [_KINDS] if name == "HeteroLinear" else []
    options = {"heads": heads} if name in _ATTENDING else {}
    return getattr(pyg, name)(width, channels, *extra, **options)


class _Trial:
    """One point on one graph."""

    def __init__(self, point: Point, edges: TypedEdges) -> None:
        name, self.device = point.layer, edges.edge_index.device
        dtype, width = getattr(torch, point.dtype), point.heads * point.channels
        self.stock = _stock(point, edges.relations).to(self.device, dtype)
        self.ours = gnnlayers.accelerate(copy.deepcopy(self.stock))
        self.x = inputs.leaf(edges.nodes, width, device=self.device, dtype=dtype)
        self.upstream, self.extra = torch.randn_like(self.x), []
        self.indices = [edges.edge_index, edges.edge_type][: 2 if name in _TYPED else 1]
        self.takes_dicts = name in ("HGTConv", *_HETERO)
        if name in MESSAGE_LAYERS:
            self.extra = further_arguments(name, edges, self.x)
        elif name == "GINEConv":
            self.extra = [inputs.leaf(len(edges.edge_type), width, device=self.device, dtype=dtype)]
        elif self.takes_dicts:
            kinds = edges.edge_type % _KINDS
            self.indices = [edges.edge_index[:, kinds == kind] for kind in range(_KINDS)]
        elif name == "HeteroLinear":
            self.indices = [torch.randint(_KINDS, (edges.nodes,), device=self.device)]

    def step(self, layer: Any, fresh: bool) -> Step:
        """With `fresh`, each run brings new index tensors. Otherwise the cache has them sorted."""

        def forward() -> Tensor:
            indices = [index.clone() for index in self.indices] if fresh else self.indices
            if self.takes_dicts:
                typed = {("n", f"r{number}", "n"): index for number, index in enumerate(indices)}
                return layer({"n": self.x}, typed)["n"]
            return tree_leaves(layer(self.x, *indices, *self.extra))[0]

        wanting = [t for t in (self.x, *self.extra, *layer.parameters()) if t.requires_grad]
        return training_step(forward, wanting, self.upstream)


def _unless_too_large(measure: Callable[[], dict[str, Any]]) -> dict[str, Any]:
    try:
        return measure()
    except torch.OutOfMemoryError:
        return {}


def _measure(
    point: Point, edges: TypedEdges, batched: bool, alone: bool, seconds: float
) -> dict[str, Any]:
    trial = _Trial(point, edges)
    ours, device = trial.step(trial.ours, batched), trial.device
    with gnnlayers.strict():
        out = ours()[0]
        row = {"ms": times(ours, device, seconds)["ms"]}
        if not batched:
            row["first_ms"] = times(trial.step(trial.ours, True), device, 0)["ms"]

    def theirs() -> dict[str, Any]:
        step = trial.step(trial.stock, batched)
        error, ms = error_of(step()[:1], [out]), once(step, device)
        found = {"pyg_ms": ms}
        if ms <= _CLEAR_WIN * row["ms"]:
            found["ms"], found["pyg_ms"] = in_turn([ours, step], device, 2 * seconds)
        # PyG sums a half type in that type, which a hub's edges overwhelm.
        return found | ({"error": error} if point.dtype == "float32" else {})

    return row if alone else row | _unless_too_large(theirs)


def _build_csr_ms(edges: TypedEdges) -> float:
    def build() -> None:
        Graph(edges.edge_index, edges.nodes, edges.edge_type, edges.relations).prepare()

    return times(build, edges.edge_index.device, 0.05)["ms"]


def _growth(name: str, nodes: int, device: torch.device) -> Iterator[dict[str, Any]]:
    """Each layer's time and memory on ten times the graph, over those on the graph."""
    graphs = [inputs.SHAPES[name](scale * nodes, device) for scale in (1, 10)]
    for layer in _LAYERS:
        found = []
        for edges in graphs:
            trial = _Trial(Point(layer, 1, 64, "float32"), edges)
            (step := trial.step(trial.ours, False))()
            found.append((times(step, device, 0.05)["ms"], peak_mib(step, device) or math.nan))
        (ms, mib), (more_ms, more_mib) = found
        yield {"graph": name, "layer": layer, "time": more_ms / ms, "memory": more_mib / mib}


def _points(pattern: str) -> Iterator[Point]:
    layers = *_LAYERS, *MESSAGE_LAYERS, *_HETERO
    for layer, dtype in itertools.product(layers, ("float32", "bfloat16", "float16")):
        widths = [width for width in _WIDTHS if width % 4 == 0 or layer not in _IN_FOUR_PARTS]
        for shape in [(1, width) for width in widths] + [*_HEADS] * (layer in _ATTENDING):
            if re.search(pattern, str(point := Point(layer, *shape, dtype))):
                yield point


def _parse() -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.sweep", description=__doc__)
    add = parser.add_argument
    add("--device", default="cuda" if torch.cuda.is_available() else "cpu")
    add("--points", default="", help="a regular expression on names like 'GATConv 8x8 float32'")
    add("--alone", default="^$", help="the same on 'hub GATConv 8x8 float32': where to skip PyG")
    add("--graphs", nargs="*", choices=[*inputs.SHAPES], default=[*inputs.SHAPES])
    add("--files", nargs="*", type=Path, default=[], help="triples, or .npz with an edge_index")
    add("--nodes", type=int, default=200_000, help="of the hub and of the graph of degree 2")
    add("--growth", action="store_true", help="also compare with ten times those two graphs")
    add("--seconds", type=float, default=0.02, help="to time each contender for")
    add("--output", type=Path, default=Path("sweep.json"))
    return parser.parse_args()


def _sweep(args: argparse.Namespace, device: torch.device, report: dict[str, Any]) -> None:
    graphs = {name: partial(inputs.SHAPES[name], args.nodes) for name in args.graphs}
    graphs |= {f"{file.parent.name}/{file.name}": partial(inputs.read, file) for file in args.files}
    for name, build in graphs.items():
        edges = build(device)
        report["build_csr_ms"][name] = _build_csr_ms(edges)
        for point in _points(args.points):
            torch.manual_seed(0)
            alone = bool(re.search(args.alone, f"{name} {point}"))
            found = _measure(point, edges, name == "molecules", alone, args.seconds)
            report["points"].append({"graph": name, **point._asdict(), **found})
            if found.get("pyg_ms", math.inf) < found["ms"]:
                print(
                    f"{name} {point}: {found['ms']:.2f} ms, PyG {found['pyg_ms']:.2f}", flush=True
                )
        if args.growth and name in ("hub", "degree2"):
            report["growth"] += _growth(name, args.nodes, device)


def main() -> None:
    args = _parse()
    device = torch.device(args.device)
    rows: list[dict[str, Any]] = []
    report = {**machine.describe(device), "build_csr_ms": {}, "growth": [], "points": rows}
    try:
        _sweep(args, device, report)
    finally:  # an interrupted run keeps what it has measured
        args.output.write_text(json.dumps(report) + "\n")
    wins = [row["ms"] <= row["pyg_ms"] for row in rows if "pyg_ms" in row]
    print(f"at least as fast as PyG at {sum(wins)} of the {len(wins)} points where it ran")
    if wrong := [row for row in rows if not row.get("error", 0) < 1e-3]:
        raise SystemExit(f"some results disagree: {wrong}")


if __name__ == "__main__":
    main()
