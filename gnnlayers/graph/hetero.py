"""Joins the edges of several relations between several node types into one typed graph."""

from collections.abc import Iterable, Sequence
from itertools import accumulate
from typing import Any, NamedTuple

import torch
from torch import Tensor

from gnnlayers._backend import check_index, check_tensor, core, modes, runs_direct
from gnnlayers.graph._cache import cached
from gnnlayers.graph._ranges import check_ranges
from gnnlayers.graph.build_csr import checked_index
from gnnlayers.graph.csr import CSR
from gnnlayers.graph.graph import Graph

_NAMES = "source", "target", "relation"


class Block(NamedTuple):
    """Where one relation's edges go."""

    name: str  # of its argument
    relation: int
    starts: tuple[int, int]  # of its two node types among all nodes
    counts: tuple[int, int]  # of their nodes


def on_device(values: Sequence[Any], device: torch.device) -> Tensor:
    """As int32, without a wait for the device."""
    return torch.tensor(values, dtype=torch.int32, device="cpu").to(device, non_blocking=True)


def _table(lengths: Sequence[int], fields: Iterable[Sequence[int]], device: torch.device) -> Tensor:
    """The lengths' `ptr`, and then the `fields` of csrc/common/join_edges.h."""
    return on_device([[*accumulate(lengths, initial=0)], *[[*each, 0] for each in fields]], device)


def _join_edges(table: Tensor, edges: Tensor | None, count: int) -> tuple[list[Tensor], bool]:
    """The sources, targets and relations; and whether all given edges are known to be in range."""
    outs = [core.empty(table, count) for _ in _NAMES]
    reports = core.reports() if table.is_cuda and edges is not None else None
    ticket = core.on(table).join_edges(table, edges, outs, reports)
    return outs, edges is None or core.is_in_range(ticket, table)


class Segments(NamedTuple):
    """Runs of a matrix's rows, laid end to end. A row may be in several."""

    ptr: Tensor
    csr: CSR  # an edge for each position, from the number of its run to its row


def segments_of(
    counts: Sequence[int], starts: Sequence[int], rows: int, device: torch.device
) -> Segments:
    table = _table(counts, [range(len(counts)), starts, starts, counts, counts], device)
    _, row, run = _join_edges(table, None, sum(counts))[0]
    sizes = {"target": rows, "source": len(counts)}
    return Segments(table[0], CSR({"target": row, "source": run}, sizes, ordered=("source",)))


def _at_once(edges: list[Tensor], blocks: Sequence[Block], device: torch.device) -> list[Tensor]:
    """The sources, targets and relations, in as many launches for any number of blocks."""
    fields = zip(*[(b.relation, *b.starts, *b.counts) for b in blocks], strict=True)
    table, joined = _table([each.shape[1] for each in edges], fields, device), torch.cat(edges, 1)
    outs, is_in_range = _join_edges(table, joined.long(), joined.shape[1])
    if not is_in_range:
        for each, block in zip(edges, blocks, strict=True):
            check_ranges([f"{block.name}[{row}]" for row in (0, 1)], [*each], block.counts)
    return outs


def _in_turn(edges: list[Tensor], blocks: Sequence[Block], device: torch.device) -> list[Tensor]:
    """For a tracer, whose sizes may be symbols, or a device without kernels."""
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
    join = _at_once if edges and runs_direct(edges) and not modes.is_capturing(device) else _in_turn
    return CSR(
        dict(zip(_NAMES, join(edges, blocks, device), strict=True)),
        dict(zip(_NAMES, (*size, relations), strict=True)),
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
