"""Joins the edges of several relations between several node types into one typed graph."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from gnnlayers._backend import check_index, check_tensor, modes
from gnnlayers.graph._cache import cached
from gnnlayers.graph._ranges import check_ranges
from gnnlayers.graph.build_csr import checked_index
from gnnlayers.graph.csr import CSR
from gnnlayers.graph.graph import Graph


class Block(NamedTuple):
    """Where one relation's edges go."""

    name: str  # of its argument
    relation: int
    starts: tuple[int, int]  # of its two node types among all nodes
    counts: tuple[int, int]  # of their nodes


def _join(*arguments: Any) -> CSR:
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
        check_ranges(names, indices, counts)
        indices = [index.int() + start for index, start in zip(indices, starts, strict=True)]
    else:
        for i, start in enumerate(starts):
            index = checked_index(indices[i], names[i], counts[i])
            indices[i] = torch.where(index < 0, -1, index + start)

    types = [torch.full_like(i, b.relation) for i, b in zip(indices[::2], blocks, strict=True)]
    none = torch.zeros(0, dtype=torch.int32, device=device)
    joined = {"source": indices[::2], "target": indices[1::2], "relation": types}
    return CSR(
        {name: torch.cat([none, *parts]) for name, parts in joined.items()},
        {"source": nodes, "target": nodes, "relation": relations},
    )


def joined_csr(
    graphs: Sequence[Any], blocks: Sequence[Block], nodes: int, relations: int, device: torch.device
) -> CSR:
    """Of all of these `edge_index` tensors and `Graph`s."""
    tensors: list[Tensor | None] = []
    masks: list[Any] = []
    for graph, block in zip(graphs, blocks, strict=True):
        if isinstance(graph, Graph):
            indices = graph._csr.indices
            check_tensor(block.name, indices["source"], device)
            tensors += [indices["source"], indices["target"]]
        else:
            check_index(block.name, graph, (2, None), device)
            tensors += [graph, None]
        masks.append(graph._csr.mask if isinstance(graph, Graph) else None)

    constant = all(isinstance(graph, Graph) for graph in graphs)
    arguments = tuple(blocks), nodes, relations, device
    csr = cached(_join, tensors, *arguments, device=device, constant=constant)
    if all(mask is None for mask in masks):
        return csr
    for i, first in enumerate(tensors[::2]):
        if masks[i] is None and first is not None:
            masks[i] = first.new_ones(first.shape[-1], dtype=torch.bool)
    return csr.view(csr.roles, torch.cat(masks))
