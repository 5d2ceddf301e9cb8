"""Runs every convolution of PyG's before and after `accelerate`, and fails if one disagrees."""

import argparse
import copy
import json
import re
import sys
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_leaves

import gnnlayers
from benchmarks import inputs, machine
from benchmarks.harness import Step, error_of
from benchmarks.pyg_convs import RECIPES, arguments_of
from benchmarks.timing import times
from gnnlayers._compiler import Route, noting

_TOLERANCE = 1e-3
# PyG gathers a matrix for each edge in these, which no large graph has the memory for.
_TOO_LARGE = "FastRGCNConv", "RGATConv"


def _step(layer: Any, arguments: list[Any]) -> Step:
    wanting = [t for t in tree_leaves(arguments) if t.requires_grad] + [*layer.parameters()]

    def step() -> list[Tensor]:
        torch.manual_seed(0)
        (out,) = tree_leaves(layer(*arguments))
        if out.requires_grad:
            torch.autograd.grad(out, wanting, out.detach(), allow_unused=True)
        return [out.detach()]

    return step


def _measure(name: str, edges: inputs.TypedEdges, width: int, seconds: float) -> dict[str, Any]:
    recipe, device = RECIPES[name], edges.edge_index.device
    stock = recipe.make(width).to(device).eval()
    ours = gnnlayers.accelerate(copy.deepcopy(stock))
    arguments = arguments_of(recipe, edges.edge_index, edges.nodes, width, torch.float32)
    with noting(route := Route()):
        found = _step(ours, arguments)()
    is_ours = any(type(m).__module__.startswith("gnnlayers.nn.conv") for m in ours.modules())
    row: dict[str, Any] = {"layer": name, "route": ["kernel"] * is_ours + route.names}
    row["ms"] = times(_step(ours, arguments), device, seconds)["ms"]
    if name in _TOO_LARGE:
        return row
    theirs = _step(stock, arguments)
    return row | {
        "error": error_of(theirs(), found),
        "pyg_ms": times(theirs, device, seconds)["ms"],
    }


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.convs", description=__doc__)
    parser.add_argument("--device", default="cuda" if torch.cuda.is_available() else "cpu")
    parser.add_argument("--graph", help="by default arxiv on a GPU, and wn18rr on a CPU")
    parser.add_argument("--width", type=int, default=64)
    parser.add_argument("--layers", default="", help="a regular expression; by default all")
    parser.add_argument("--seconds", type=float, default=0.2, help="to time each side for")
    parser.add_argument("--output", type=Path, default=Path("convs.json"))
    args = parser.parse_args()

    device = torch.device(args.device)
    graph = args.graph or ("wn18rr" if device.type == "cpu" else "arxiv")
    edges, rows = inputs.graph(graph, device), list[dict[str, Any]]()
    report = {**machine.describe(device), "graph": graph, "width": args.width, "layers": rows}
    # A Weisfeiler-Lehman step hashes in Python, and has neither messages nor gradients.
    for name in sorted({*filter(re.compile(args.layers).search, RECIPES)} - {"WLConv"}):
        rows.append(_measure(name, edges, args.width, args.seconds))
        print(*[f"{v:.3g}" if isinstance(v, float) else v for v in rows[-1].values()], flush=True)
        args.output.write_text(json.dumps(report) + "\n")
    if not all(row.get("error", 0) <= _TOLERANCE for row in rows):
        sys.exit("some results disagree")


if __name__ == "__main__":
    main()
