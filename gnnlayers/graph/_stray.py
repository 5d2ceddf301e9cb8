"""Node ids far above the number of edges, for which an offset for each node would take gigabytes.

They come from hashed or global ids, or from one stray value.
"""

from collections.abc import Sequence

import torch
from torch import Tensor

from gnnlayers._backend import modes
from gnnlayers.graph._groupings import Groupings

_ENDS, _NODES_AN_EDGE = ("source", "target"), 16
# Beyond so many nodes for each edge, these many more are renumbered, or else refused.
_RENUMBERED, _REFUSED = 1 << 20, 1 << 26


def check_inferred(name: str, size: int, edges: int, cure: str) -> None:
    """For a size that the largest id gave, where the job needs memory for each id below it."""
    if not modes.is_traced() and size > _REFUSED + _NODES_AN_EDGE * edges:
        raise ValueError(
            f"{name} holds the id {size - 1:,} among only {edges:,} edges; if that is meant, {cure}"
        )


def has_stray_ids(graphs: Sequence[Groupings]) -> bool:
    if modes.is_traced():
        return False
    nodes = edges = 0
    for graph in graphs:
        nodes = max(nodes, graph.sizes["source"], graph.sizes["target"])
        edges += graph.indices["source"].shape[0]
    return nodes > _RENUMBERED + _NODES_AN_EDGE * edges and modes.can_read(graph.indices["source"])


def renumbered(graphs: Sequence[Groupings]) -> tuple[Tensor, list[Groupings]]:
    """The ids that the graphs use, in rising order, and the graphs over the places among those."""
    ids = torch.cat([graph.indices[end] for graph in graphs for end in _ENDS]).unique()
    sizes, found = dict.fromkeys(_ENDS, len(ids)), []
    for graph in graphs:
        ends = {end: torch.searchsorted(ids, graph.indices[end], out_int32=True) for end in _ENDS}
        found.append(Groupings(ends, sizes, graph.ordered))
    return ids, found


def restored(graph: Groupings, ids: Tensor, size: tuple[int, int]) -> Groupings:
    """The inverse of `renumbered`, for a graph of that size."""
    ends = {end: ids.index_select(0, graph.indices[end]) for end in _ENDS}
    return Groupings(ends, dict(zip(_ENDS, size, strict=True)), graph.ordered)
