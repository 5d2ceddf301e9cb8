"""The arguments that layers over an untyped graph share: `x`, `edge_index`, `size` and weights."""

from typing import Any

import torch
from torch import Tensor

from gnnlayers._backend.tensors import dense
from gnnlayers.graph import Graph
from gnnlayers.graph._arguments import plain_graph, stated_size
from gnnlayers.graph._checks import INTEGERS, as_count, check_shape, check_tensor
from gnnlayers.nn._pyg import DropInConv
from gnnlayers.ops._checks import as_rows
from gnnlayers.ops._neighbours import Neighbours

Pair = tuple[Tensor, Tensor | None]
Size = tuple[int | None, int | None] | None


class NeighbourConv(DropInConv):
    """Goes before such a PyG layer in a layer's bases."""

    flow: str
    node_dim: int
    explain: bool | None

    def _why_unfused(self, x: Any, edge_index: Any) -> str | None:
        if isinstance(x, Tensor) and not x.is_floating_point():
            return f"x is {x.dtype}, not floating-point"
        return "an explainer is at work" if self.explain else super()._why_unfused(x, edge_index)

    def _nodes_first(self, name: str, x: Any) -> Tensor:
        check_tensor(name, x := dense(x))
        if x.dim() < 2 or not -x.dim() <= self.node_dim < x.dim():
            raise ValueError(f"{name} must have shape [*, rows, channels], got {list(x.shape)}")
        return x if x.dim() == 2 and self.node_dim % 2 == 0 else x.movedim(self.node_dim, 0)

    def _nodes_back(self, x: Tensor) -> Tensor:
        if x.dim() == 2 and self.node_dim % 2 == 0:
            return x
        return x.movedim(0, self.node_dim).clone(memory_format=torch.contiguous_format)

    def _size_of(self, counts: tuple[int, int | None], edge_index: Any, size: Size) -> Any:
        """The numbers of nodes for row 0 and for row 1.

        `counts` and `size` are of the senders and then the receivers, whatever the flow.
        """
        if size is not None and not (isinstance(size, tuple | list) and len(size) == 2):
            raise ValueError(f"size must be (sources, targets), got {size}")
        step = -1 if self.flow == "target_to_source" else 1
        rows: list[Any] = list(stated_size(edge_index))[::step]
        for end, count in enumerate(counts):
            name = "edge_index"
            if rows[end] is None and size is not None and size[end] is not None:
                name, rows[end] = "size", as_count("size", size[end])
            if count is not None:
                if rows[end] is not None and rows[end] != count:
                    raise ValueError(
                        f"x has {count} nodes at end {end}, but {name} has {rows[end]}"
                    )
                rows[end] = count
        return (rows[0], rows[0] if rows[1] is None else rows[1])[::step]

    def _sized(
        self, counts: tuple[int, int | None], edge_index: Any, size: Size, device: torch.device
    ) -> Neighbours:
        wanted = self._size_of(counts, edge_index, size)
        graph = plain_graph("edge_index", edge_index, wanted, device, of="x")
        return Neighbours(*graph, reverse=self.flow == "target_to_source")

    def _neighbours(self, pair: Pair, edge_index: Any, size: Size) -> tuple[Neighbours, Tensor]:
        """The graph, and its senders' features with the nodes first."""
        source, target = pair
        x = as_rows("x", self._nodes_first("x", source))
        if target is not None:
            target = x if target is source else self._nodes_first("x", target)
        counts = x.shape[0], None if target is None else target.shape[0]
        return self._sized(counts, edge_index, size, x.device), x


def as_pair(x: Any) -> Pair:
    if isinstance(x, Tensor):
        return x, x
    if not isinstance(x, tuple | list) or len(x) != 2:
        raise TypeError(f"x must be a tensor or a pair of them, got {type(x).__name__}")
    return x[0], x[1]


def checked_weight(edge_weight: Any, edges: int, device: torch.device) -> Tensor | None:
    """[E] or, as PyG allows, [E, 1]. Integers count as weights too."""
    if edge_weight is None:
        return None
    check_tensor("edge_weight", edge_weight := dense(edge_weight), device)
    if edge_weight.dim() == 2 and edge_weight.shape[1] == 1:
        edge_weight = edge_weight.squeeze(1)
    check_shape("edge_weight", edge_weight, (edges,))
    if edge_weight.is_complex():
        raise ValueError(f"edge_weight must be real, got {edge_weight.dtype}")
    return edge_weight


def scaled_weight(edge_weight: Any, values: Tensor | None, edges: int, x: Tensor) -> Tensor | None:
    """`edge_weight`, times the values of a sparse `adj_t`."""
    weight = checked_weight(edge_weight, edges, x.device)
    return values if weight is None else weight if values is None else weight * values


def _as_long(index: Any) -> Any:
    """PyG takes other integers too, but torch's scatter then has wrong gradients."""
    is_index = (
        isinstance(index, Tensor) and index.layout == torch.strided and index.dtype in INTEGERS
    )
    return index.long().resolve_neg() if is_index else index


def for_pyg(
    edge_index: Any, size: Size = None, values: Any = None, axis: int = 0
) -> tuple[Any, ...]:
    """`edge_index`, `size` and per-edge `values` without a `Graph` and its masked edges."""
    if not isinstance(edge_index, Graph):
        return _as_long(edge_index), size, _as_long(values)
    values = _as_long(values)
    keep, given = edge_index.mask, size or (None, None)
    ends = [own if own is not None else given[i] for i, own in enumerate(stated_size(edge_index))]
    if keep is None:
        return edge_index.edge_index, ends, values
    (kept,) = keep.nonzero(as_tuple=True)
    values = None if values is None else values.index_select(axis, kept)
    return edge_index.edge_index[:, kept], ends, values
