"""Seeded inputs. Those named after public data sets have their sizes and skew, but no locality."""

import functools
import math
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import torch
from torch import Tensor
from torch_geometric.data import Batch, Data

# nodes, edges, about the largest degree, relations
_GRAPHS = {
    "cora": (2_708, 10_556, 168, 1),
    "arxiv": (169_343, 2_315_598, 13_161, 1),
    "reddit": (232_965, 114_615_892, 21_657, 1),
    "products": (2_449_029, 123_718_280, 17_481, 1),
    "fb15k237": (14_541, 544_230, 7_614, 474),
    "wn18rr": (40_943, 173_670, 482, 22),
    "yago310": (123_182, 2_158_080, 61_044, 74),
    "am": (1_666_764, 11_976_642, 200_000, 266),
    "mag": (1_939_743, 42_222_014, 700_000, 8),
}

# rows, segments
_SEGMENTS = {
    "small": (58_086, 90),
    "few": (2_000_000, 8),
    "skewed": (2_000_000, 266),
    "many": (500_000, 4_096),
}


@dataclass(frozen=True)
class TypedEdges:
    edge_index: Tensor
    edge_type: Tensor
    nodes: int
    relations: int


def _shares(choices: int, exponent: float) -> Tensor:
    """Probabilities that fall with a power of the rank."""
    sizes = torch.arange(1, choices + 1, dtype=torch.float64).pow(-exponent)
    return sizes / sizes.sum()


def _exponent_for(choices: int, largest_share: float) -> float:
    exponent, step = 2.0, 1.0
    for _ in range(19):
        exponent += step if _shares(choices, exponent)[0] < largest_share else -step
        step /= 2
    return exponent


def _sample(shares: Tensor, count: int, generator: torch.Generator) -> Tensor:
    device = generator.device
    draws = torch.rand(count, dtype=torch.float64, generator=generator, device=device)
    return torch.bucketize(draws, shares.cumsum(0)[:-1].to(device))


def graph(name: str, device: torch.device, scale: float = 1.0) -> TypedEdges:
    """Unsorted edges whose ends follow a power law, and whose types follow Zipf's."""
    if name == "zinc":  # a batch of 128
        batch = Batch.from_data_list(molecules(128)).to(device)
        return TypedEdges(batch.edge_index, batch.edge_attr, batch.num_nodes, 4)
    *counts, relations = _GRAPHS[name]
    nodes, edges, degree = (math.ceil(count * scale) for count in counts)
    generator = torch.Generator(device).manual_seed(0)
    names = torch.randperm(nodes, generator=generator, device=device)
    ranks = _sample(_shares(nodes, _exponent_for(nodes, degree / edges)), 2 * edges, generator)
    edge_type = _sample(_shares(relations, 1), edges, generator)
    return TypedEdges(names[ranks].view(2, edges), edge_type, nodes, relations)


def _both_ways(source: Tensor, target: Tensor, nodes: int) -> TypedEdges:
    """With four random types, and four for the reverse edges."""
    types = torch.randint(4, source.shape, device=source.device)
    ends = torch.stack([torch.cat([source, target]), torch.cat([target, source])])
    return TypedEdges(ends, torch.cat([types, types + 4]), nodes, 8)


def _hub(nodes: int, device: torch.device) -> TypedEdges:
    leaves = torch.arange(1, nodes, device=device)
    return _both_ways(leaves, torch.zeros_like(leaves), nodes)


def _ring(nodes: int, device: torch.device) -> TypedEdges:
    order = torch.randperm(nodes, device=device)
    return _both_ways(order, order.roll(1), nodes)


def _molecules(_: int, device: torch.device) -> TypedEdges:
    """A thousand chains of 10 to 40 atoms, in which every ninth atom closes a ring."""
    sizes = torch.randint(10, 41, (1000,), device=device)
    atoms = torch.arange(int(sizes.sum()), device=device)
    place = atoms - (sizes.cumsum(0) - sizes).repeat_interleave(sizes)
    chained, closing = atoms[place > 0], atoms[place % 9 == 8]
    bonded, order = torch.cat([chained, closing]).sort(stable=True)
    return _both_ways(bonded, torch.cat([chained - 1, closing - 5])[order], len(atoms))


SHAPES = {"hub": _hub, "degree2": _ring, "molecules": _molecules}


def molecules(count: int) -> list[Data]:
    """Such chains as single graphs, with ZINC's 23 atoms and 50 edges on average, and its types."""
    generator, graphs = torch.Generator().manual_seed(0), []
    draw = functools.partial(torch.randint, generator=generator)
    for size in draw(15, 32, (count,)).tolist():
        atoms = torch.arange(size)
        chained, closing = atoms[1:], atoms[6::7]
        bonds = torch.stack([torch.cat([chained, closing]), torch.cat([chained - 1, closing - 5])])
        edge_index, kinds = torch.cat([bonds, bonds.flip(0)], 1), draw(1, 4, bonds.shape[1:])
        y = torch.randn(1, generator=generator)
        graphs.append(Data(draw(28, (size,)), edge_index, kinds.repeat(2), y))
    return graphs


def read(path: Path, device: torch.device) -> TypedEdges:
    """A NumPy archive's `edge_index`, or a file of triples; with the reverse edges."""
    if path.suffix == ".npz":
        source, target = torch.from_numpy(np.load(path)["edge_index"]).to(device, torch.long)
        return _both_ways(source, target, int(max(source.max(), target.max())) + 1)
    from gnnlayers.train import read_triples

    heads, relations, tails = np.array(read_triples(path)).T
    names, ends = np.unique(np.concatenate([heads, tails]), return_inverse=True)
    kinds, types = np.unique(relations, return_inverse=True)
    edge_index = torch.from_numpy(ends).view(2, -1)
    edge_index = torch.cat([edge_index, edge_index.flip(0)], 1).to(device)
    edge_type = torch.from_numpy(np.concatenate([types, types + len(kinds)])).to(device)
    return TypedEdges(edge_index, edge_type, len(names), 2 * len(kinds))


def row_types(name: str) -> tuple[Tensor, Tensor]:
    """Shuffled types that follow Zipf's law, and the `ptr` of their sorted order, on the CPU."""
    rows, segments = _SEGMENTS[name]
    types = _sample(_shares(segments, 1), rows, torch.Generator().manual_seed(0))
    return types, torch.searchsorted(types.sort().values, torch.arange(segments + 1))


def by_target(edges: TypedEdges) -> tuple[Tensor, Tensor]:
    """CSR's offsets and columns, with a row for each target."""
    source, target = edges.edge_index
    keys = (target * edges.nodes + source).sort().values
    bounds = torch.arange(edges.nodes + 1, device=keys.device) * edges.nodes
    return torch.searchsorted(keys, bounds), keys % edges.nodes


def minibatch(device: torch.device) -> tuple[Tensor, int]:
    """The edges and the number of nodes of 1,024 seeds' neighborhoods, at fan-out 15, 10 and 5."""
    generator = torch.Generator(device).manual_seed(0)
    sources, targets, frontier = [], [], range(1024)
    for fan_out in (15, 10, 5):
        count = len(frontier) * fan_out
        targets.append(frontier.start + torch.arange(count, device=device) // fan_out)
        frontier = range(frontier.stop, frontier.stop + count * 7 // 10)  # the rest are known nodes
        sources.append(torch.randint(frontier.stop, (count,), generator=generator, device=device))
    return torch.stack([torch.cat(sources), torch.cat(targets)]), frontier.stop


def leaf(*shape: int, device: torch.device, dtype: torch.dtype = torch.float32) -> Tensor:
    return torch.randn(shape, device=device, dtype=dtype, requires_grad=True)
