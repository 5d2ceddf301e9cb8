"""What the untyped layers ask of a graph: a reduction over each node's neighbours, and degrees."""

import math

import torch
from torch import Tensor

from gnnlayers._backend.edits import snapshot
from gnnlayers._backend.kernels import accumulator
from gnnlayers.graph._groupings import Edges, Groupings
from gnnlayers.ops._broadcast import broadcast, flat_rows
from gnnlayers.ops._edges import reduce_edges, wants_gradient
from gnnlayers.ops._message import EDGE, SOURCE, TARGET, Message, Operand
from gnnlayers.ops._row_sum import row_sum


class Neighbours:
    """A graph in the direction of its messages. With `reverse`, they run from row 1 to row 0.

    Arguments are already checked. Tensors have their nodes or edges on the first axis.
    """

    def __init__(self, groupings: Groupings, mask: Tensor | None, reverse: bool) -> None:
        self._groupings, self._mask, self._reverse = groupings, mask, reverse
        self._source, self._target = ("target", "source") if reverse else ("source", "target")
        self.num_edges = groupings.indices["source"].shape[0]
        self.num_targets = groupings.sizes[self._target]

    @property
    def size(self) -> tuple[int, int]:
        """The numbers of nodes for row 0 and for row 1."""
        return self._groupings.sizes["source"], self._groupings.sizes["target"]

    def edges(self, *on_sources: Tensor | None) -> Edges:
        """With the targets as side 1 and the sources as side 2, which is grouped if any of these
        tensors wants a gradient."""
        grouped = False
        for tensor in on_sources:
            grouped = grouped or (tensor is not None and wants_gradient(tensor))
        return self._groupings.edges({self._target: True, self._source: grouped}, self._mask)

    @staticmethod
    def sums_rows(x: Tensor, reducer: str, edge_weight: Tensor | None) -> bool:
        """Whether `row_sum` computes this reduction."""
        return (
            edge_weight is None and reducer in ("sum", "mean") and x.dim() == 2 and x.shape[1] > 0
        )

    def reduce(
        self,
        x: Tensor,
        reducer: str,
        edge_weight: Tensor | None = None,
        source_weight: Tensor | None = None,
    ) -> Tensor:
        """Of `edge_weight[e] * source_weight[j] * x[j]`."""
        edges, weight, side = self.edges(x), edge_weight, EDGE
        if source_weight is None and self.sums_rows(x, reducer, edge_weight):
            return row_sum(edges, x, mean=reducer == "mean")
        if source_weight is not None and edge_weight is not None:
            factors = Operand(edge_weight[:, None], EDGE), Operand(source_weight[:, None], SOURCE)
            weight = reduce_edges(
                self.edges(source_weight), Message("mul", *factors), EDGE
            ).squeeze(1)
        elif source_weight is not None:
            weight, side = source_weight, SOURCE
        # Leading batch axes arrive here as strided ones, which the kernel reads in place.
        rows = x if x.dim() == 2 else x.reshape(x.shape[0], math.prod(x.shape[1:-1]), x.shape[-1])
        message = Message("copy", Operand(rows, SOURCE), None, _weighting(weight, side, rows))
        out = reduce_edges(edges, message, TARGET, reducer)
        return out if x.dim() == 2 else out.view(out.shape[0], *x.shape[1:])

    def reduce_rectified(
        self, x: Tensor, edge_attr: Tensor, reducer: str, edge_weight: Tensor | None
    ) -> Tensor:
        """Of `edge_weight[e] * relu(x[j] + edge_attr[e])`."""
        edges = self.edges(x)

        def run(lhs: Tensor, rhs: Tensor, shape: list[int]) -> Tensor:
            weight = _weighting(edge_weight, EDGE, lhs)
            message = Message("rectify", Operand(lhs, SOURCE), Operand(rhs, EDGE), weight)
            return reduce_edges(edges, message, TARGET, reducer, shape=shape)

        return broadcast(("x", "edge_attr"), x, edge_attr, run)

    def with_loops(
        self, weight: Tensor | None, fill: float, adds: bool = False
    ) -> tuple["Neighbours", Tensor | None]:
        """With exactly one loop at each node, and the weights of those edges.

        A node's last loop keeps its weight, and a new one gets `fill`. With `adds`, all gain it.
        """
        mask, nodes = self._mask, self.num_targets
        if weight is not None:
            indices = self._groupings.indices
            loop = (indices["source"] == indices["target"]) & (indices["target"] >= 0)
            loop, node = (
                loop if mask is None else loop & mask,
                indices["target"].clamp(min=0).long(),
            )
            number = torch.where(loop, torch.arange(self.num_edges, device=node.device), -1)
            last = node.new_full((nodes,), -1).scatter_reduce(0, node, number, "amax")
            kept = torch.where(loop & (number == last[node]), weight, 0)
            own = weight.new_zeros(nodes).index_add(0, node, kept)
            weight = torch.cat([weight, own + fill if adds else torch.where(last < 0, fill, own)])
        if mask is not None:
            mask = torch.cat([mask, mask.new_ones(min(self.size))])
        return Neighbours(self._groupings.with_loops(), mask, self._reverse), weight

    def reduce_others(self, edge_attr: Tensor, reducer: str) -> Tensor:
        """Over the edges that are no loops, for each node of row 1 whatever the direction."""
        indices = self._groupings.indices
        others = self._groupings.part("others", lambda: indices["source"] != indices["target"])
        mask = others if self._mask is None else others & self._mask
        edges = self._groupings.edges({"target": True}, mask)
        edge_attr = snapshot(edge_attr) if reducer in ("min", "max") else edge_attr
        return flat_rows(
            edge_attr,
            lambda rows: reduce_edges(edges, Message("copy", Operand(rows, EDGE)), 1, reducer),
        )

    def present_edges(self) -> tuple[Tensor, Tensor]:
        """The numbers and the `edge_index` of the edges that `with_loops` did not drop."""
        source, target = self._groupings.indices["source"], self._groupings.indices["target"]
        kept = self._groupings.part("present", lambda: ((source | target) >= 0).nonzero()[:, 0])
        return kept, torch.stack([source, target]).index_select(1, kept).long()

    def inverse_root_degree(self, weight: Tensor | None, dtype: torch.dtype) -> Tensor:
        """One over the root of each node's weighted in-degree, and 0 where that is 0."""
        groupings = self._groupings
        if weight is None and self._mask is None:
            offsets = groupings.grouped(self._target)[1].offsets
            name = f"{self._target} roots " + ("64" if dtype == torch.float64 else "32")
            return groupings.part(name, lambda: offsets.diff().to(dtype).rsqrt_().nan_to_num_(0, 0))
        if weight is None:
            weight = groupings.indices["source"].new_ones(1, dtype=dtype).expand(self.num_edges)
        message = Message("copy", Operand(weight[:, None], EDGE))
        return _inverse_root(reduce_edges(self.edges(), message, TARGET).squeeze(1))


def _weighting(weight: Tensor | None, side: int, like: Tensor) -> Operand | None:
    if weight is None:
        return None
    weight = weight.to(accumulator(like.dtype))
    return Operand(weight if like.dim() == 2 else weight[:, None], side)


def _inverse_root(degree: Tensor) -> Tensor:
    isolated = degree == 0
    return degree.masked_fill(isolated, 1).rsqrt().masked_fill(isolated, 0)
