"""Joins the edges of several relations between several node types into one typed graph."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from gnnlayers._backend import modes
from gnnlayers.graph import _checks
from gnnlayers.graph._cache import cached
from gnnlayers.graph._groupings import Groupings
from gnnlayers.graph.graph import Graph


class Block(NamedTuple):
    """Where one relation's edges go."""

    name: str  # of its argument
    relation: int
    starts: tuple[int, int]  # of its two node types among all nodes
    counts: tuple[int, int]  # of their nodes


def _join(*arguments: Any) -> Groupings:
    *tensors, blocks, nodes, relations, device = arguments
    ends = [
        first.unbind() if second is None else (first, second)
        for first, second in zip(tensors[::2], tensors[1::2], strict=True)
    ]
    indices = [index for pair in ends for index in pair]
    names = [f"{block.name}[{row}]" for block in blocks for row in (0, 1)]
    counts = [count for block in blocks for count in block.counts]
    starts = [start for block in blocks for start in block.starts]

    if indices and all(map(modes.can_read, indices)):
        filled = [i for i, index in enumerate(indices) if index.numel()]
        extremes = [end.long() for i in filled for end in indices[i].aminmax()]
        found = modes.read(torch.stack(extremes)) if filled else []  # one sync for all
        for i, low, high in zip(filled, found[::2], found[1::2], strict=True):
            _checks.check_range(names[i], (low, high), counts[i])
        indices = [index.int() + start for index, start in zip(indices, starts, strict=True)]
    else:
        for i, start in enumerate(starts):
            index = _checks.checked_index(indices[i], names[i], counts[i])
            indices[i] = torch.where(index < 0, -1, index + start)

    types = [torch.full_like(i, b.relation) for i, b in zip(indices[::2], blocks, strict=True)]
    none = torch.zeros(0, dtype=torch.int32, device=device)
    sides = {"source": indices[::2], "target": indices[1::2], "relation": types}
    return Groupings(
        {side: torch.cat([none, *parts]) for side, parts in sides.items()},
        {"source": nodes, "target": nodes, "relation": relations},
    )


def joined_graph(
    graphs: Sequence[Any], blocks: Sequence[Block], nodes: int, relations: int, device: torch.device
) -> tuple[Groupings, Tensor | None]:
    """The groupings and the mask of all of these `edge_index` tensors and `Graph`s."""
    tensors: list[Tensor | None] = []
    masks: list[Any] = []
    for graph, block in zip(graphs, blocks, strict=True):
        if isinstance(graph, Graph):
            indices = graph._groupings.indices
            _checks.check_tensor(block.name, indices["source"], device)
            tensors += [indices["source"], indices["target"]]
        else:
            _checks.check_index(block.name, graph, (2, None), device)
            tensors += [graph, None]
        masks.append(graph._mask if isinstance(graph, Graph) else None)

    constant = all(isinstance(graph, Graph) for graph in graphs)
    arguments = tuple(blocks), nodes, relations, device
    groupings = cached(_join, tensors, *arguments, device=device, constant=constant)
    if all(mask is None for mask in masks):
        return groupings.for_call(), None
    for i, first in enumerate(tensors[::2]):
        if masks[i] is None and first is not None:
            masks[i] = first.new_ones(first.shape[-1], dtype=torch.bool)
    return groupings.for_call(), torch.cat(masks)
