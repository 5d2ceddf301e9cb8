"""Node ids far above the number of edges, for which a pointer for each node would take gigabytes.

They come from hashed or global ids, or from one stray value.
"""

from collections.abc import Sequence

import torch
from torch import Tensor

from gnnlayers._backend import modes
from gnnlayers.graph._ranges import NODES_AN_EDGE
from gnnlayers.graph.csr import CSR, ENDS

_SPARE_NODES = 1 << 20


def has_stray_ids(graphs: Sequence[CSR]) -> bool:
    if modes.is_traced():
        return False
    nodes, most = 0, _SPARE_NODES
    for graph in graphs:
        nodes = max(nodes, graph.sizes["source"], graph.sizes["target"])
        most += NODES_AN_EDGE * graph.num_edges
    return nodes > most and modes.can_read(graph.indices["source"])


def renumbered(graphs: Sequence[CSR]) -> tuple[Tensor, list[CSR]]:
    """The ids that the graphs use, in rising order, and the graphs over the places among those."""
    ids = torch.cat([graph.indices[end] for graph in graphs for end in ENDS]).unique()
    sizes, found = dict.fromkeys(ENDS, len(ids)), []
    for graph in graphs:
        ends = {end: torch.searchsorted(ids, graph.indices[end], out_int32=True) for end in ENDS}
        found.append(CSR(ends, sizes, graph.roles, graph.ordered, graph.mask))
    return ids, found


def restored(graph: CSR, ids: Tensor, size: tuple[int, int]) -> CSR:
    """The inverse of `renumbered`, for a graph of that size."""
    ends = {end: ids.index_select(0, graph.indices[end]) for end in ENDS}
    return CSR(ends, {"source": size[0], "target": size[1]}, ordered=graph.ordered)
