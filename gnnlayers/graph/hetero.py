"""Joins the edges of several relations between several node types into one typed graph."""

from collections.abc import Sequence
from itertools import accumulate
from typing import Any, NamedTuple

import torch
from torch import Tensor

from gnnlayers._backend import check_index, check_tensor, modes
from gnnlayers.graph._cache import cached
from gnnlayers.graph._ranges import check_ranges
from gnnlayers.graph.build_csr import checked_index, count_below
from gnnlayers.graph.csr import CSR
from gnnlayers.graph.graph import Graph


class Block(NamedTuple):
    """Where one relation's edges go."""

    name: str  # of its argument
    relation: int
    starts: tuple[int, int]  # of its two node types among all nodes
    counts: tuple[int, int]  # of their nodes


def on_device(values: Sequence[Any], device: torch.device) -> Tensor:
    """As int32, without a wait for the device."""
    return torch.tensor(values, dtype=torch.int32, device="cpu").to(device, non_blocking=True)


def _repeated(
    counts: Sequence[int], columns: list[Sequence[int]], device: torch.device
) -> tuple[Tensor, Tensor]:
    """The counts' `ptr`; and as [columns, total], each count's values so many times."""
    ptr = [*accumulate(counts, initial=0)]
    table = on_device([ptr, *[[*column, 0] for column in columns]], device)
    return table[0], table[1:].index_select(1, count_below(table[0, 1:], ptr[-1], or_equal=True))


class Segments(NamedTuple):
    """Runs of a matrix's rows, laid end to end. A row may be in several."""

    ptr: Tensor
    csr: CSR  # an edge for each position, from the number of its run to its row


def segments_of(
    counts: Sequence[int], starts: Sequence[int], rows: int, device: torch.device
) -> Segments:
    shifts = [start - first for start, first in zip(starts, accumulate(counts, initial=0))]  # noqa: B905
    ptr, (run, shift) = _repeated(counts, [range(len(counts)), shifts], device)
    row = shift + torch.arange(len(run), dtype=torch.int32, device=device)
    sizes = {"target": rows, "source": len(counts)}
    return Segments(ptr, CSR({"target": row, "source": run}, sizes, ordered=("source",)))


def _at_once(edges: list[Tensor], blocks: Sequence[Block], device: torch.device) -> list[Tensor]:
    """The sources, targets and relations, in as many launches for any number of blocks."""
    columns = [*zip(*[(*b.counts, *b.starts, b.relation) for b in blocks], strict=True)]
    table = _repeated([each.shape[1] for each in edges], [*columns], device)[1]
    joined, (counts, starts, (relation,)) = torch.cat(edges, 1), table.split(2)
    if ((joined < 0) | (joined >= counts)).any():
        for each, block in zip(edges, blocks, strict=True):
            check_ranges([f"{block.name}[{row}]" for row in (0, 1)], [*each], block.counts)
    return [*joined.int() + starts, relation.clone()]


def _in_turn(edges: list[Tensor], blocks: Sequence[Block], device: torch.device) -> list[Tensor]:
    """For a tracer, whose sizes may be symbols and whose values cannot be read."""
    found = [[torch.zeros(0, dtype=torch.int32, device=device)] for _ in range(3)]
    for each, block in zip(edges, blocks, strict=True):
        for row in (0, 1):
            index = checked_index(each[row], f"{block.name}[{row}]", block.counts[row])
            found[row].append(torch.where(index < 0, -1, index + block.starts[row]))
        found[2].append(torch.full_like(index, block.relation))
    return [torch.cat(parts) for parts in found]


def _join(*arguments: Any) -> CSR:
    *tensors, blocks, size, relations, device = arguments
    edges = [
        first if second is None else torch.stack([first, second])
        for first, second in zip(tensors[::2], tensors[1::2], strict=True)
    ]
    join = _at_once if edges and all(map(modes.can_read, edges)) else _in_turn
    names = "source", "target", "relation"
    return CSR(
        dict(zip(names, join(edges, blocks, device), strict=True)),
        dict(zip(names, (*size, relations), strict=True)),
    )


def _is_usual(edge_index: Any, device: torch.device) -> bool:
    """Quicker than `check_index`, for a schema of many relations."""
    if type(edge_index) is not Tensor or edge_index.shape[:-1] != (2,):
        return False
    kind = edge_index.dtype, edge_index.layout, edge_index.device
    return kind == (torch.int64, torch.strided, device)


def joined_csr(
    graphs: Sequence[Any],
    blocks: Sequence[Block],
    size: tuple[int, int],
    relations: int,
    device: torch.device,
) -> CSR:
    """Of all of these `edge_index` tensors and `Graph`s."""
    tensors: list[Tensor | None] = []
    masks: list[Any] = [None] * len(graphs)
    for i, graph in enumerate(graphs):
        if isinstance(graph, Graph):
            indices, masks[i] = graph._csr.indices, graph._csr.mask
            check_tensor(blocks[i].name, indices["source"], device)
            tensors += indices["source"], indices["target"]
        else:
            if not _is_usual(graph, device):
                check_index(blocks[i].name, graph, (2, None), device)
            tensors += graph, None

    constant = all(isinstance(graph, Graph) for graph in graphs)
    arguments = tuple(blocks), size, relations, device
    csr = cached(_join, tensors, *arguments, device=device, constant=constant)
    if all(mask is None for mask in masks):
        return csr
    for i, first in enumerate(tensors[::2]):
        if masks[i] is None and first is not None:
            masks[i] = first.new_ones(first.shape[-1], dtype=torch.bool)
    return csr.view(csr.roles, torch.cat(masks))
