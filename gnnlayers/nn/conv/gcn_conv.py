"""`GCNConv`."""

from typing import Any

import torch
import torch_geometric.nn
from torch import Tensor
from torch_geometric.nn.conv.gcn_conv import gcn_norm

from gnnlayers import _primitives
from gnnlayers._backend import accumulator, modes, snapshot
from gnnlayers._primitives import Epilogue, Message, Operand, aggregate, spmm, with_bias
from gnnlayers.graph import CSR, EDGE, SOURCE, TARGET, Graph
from gnnlayers.nn._adjacency import for_pyg
from gnnlayers.nn._pyg import Plan
from gnnlayers.nn.conv._linears import apply_linears
from gnnlayers.nn.conv._neighbor_conv import NeighborConv, checked_weight

__all__ = ["GCNConv"]


def with_loop_weights(adj: CSR, weight: Tensor, fill: float, adds: bool) -> Tensor:
    """For `adj.with_loops()`. A node's last loop keeps its weight, and a new one gets `fill`. With
    `adds`, all gain it."""
    target, nodes = adj.index(TARGET), adj.size(TARGET)
    loop, node = (adj.index(SOURCE) == target) & (target >= 0), target.clamp(min=0).long()
    loop = loop if adj.mask is None else loop & adj.mask
    number = torch.where(loop, torch.arange(adj.num_edges, device=node.device), -1)
    last = node.new_full((nodes,), -1).scatter_reduce(0, node, number, "amax")
    kept = torch.where(loop & (number == last[node]), weight, 0)
    own = weight.new_zeros(nodes).index_add(0, node, kept)
    return torch.cat([weight, own + fill if adds else torch.where(last < 0, fill, own)])


def inverse_root_degree(adj: CSR, weight: Tensor | None, like: Tensor) -> Tensor:
    """Of each node's weighted in-degree, and 0 where that is 0, in the accumulator's type."""
    if weight is None and adj.mask is None:
        name = adj.roles[0] + (" roots 64" if like.dtype == torch.float64 else " roots 32")
        if name not in adj.parts:
            dtype = accumulator(like.dtype)
            adj.part(name, lambda: adj.rowptr.diff().to(dtype).rsqrt_().nan_to_num_(0, 0))
        return adj.parts[name]
    if weight is None:
        weight = like.new_ones(1, dtype=accumulator(like.dtype)).expand(adj.num_edges)
    isolated = (degree := _primitives.scatter(adj, weight)) == 0
    return degree.masked_fill(isolated, 1).rsqrt().masked_fill(isolated, 0)


class GCNConv(NeighborConv, torch_geometric.nn.GCNConv):
    """The graph convolution of Kipf and Welling, with PyG's constructor:

        out[i] = bias + AGGR over edges e = (j, i) of w[e] / sqrt(d[j] * d[i]) * lin(x[j])

    where `d` is the weighted in-degree, after each node has been given exactly one loop.

    >>> GCNConv(8, 4)(torch.randn(3, 8), torch.tensor([[0, 1], [1, 2]])).shape
    torch.Size([3, 4])
    """

    _cached_edge_index: Any

    def forward(
        self, x: Tensor, edge_index: Tensor | Graph, edge_weight: Tensor | None = None
    ) -> Tensor:
        """
        Args:
            x: [*, N, in_channels].
            edge_index: Integers [2, E], a `Graph`, or a sparse `adj_t`, whose values replace
                `edge_weight`.
            edge_weight: [E], differentiable.
        """
        if isinstance(x, (tuple, list)) or (plan := self._plan(x, edge_index)) is None:
            edge_index, _, edge_weight = for_pyg(edge_index, None, edge_weight)
            return super().forward(x, edge_index, edge_weight)

        if not isinstance(x, Tensor):
            raise TypeError(f"x must be a tensor, got {type(x).__name__}")
        (projected,) = apply_linears(plan, (self.lin, x))
        normalize, bias = self.normalize, self.bias
        if normalize and (self.cached or self._cached_edge_index is not None):
            given = projected, edge_index, edge_weight, x.dtype
            (edge_index, edge_weight), normalize = self._cached(plan, *given), False
        loops = normalize and self.add_self_loops
        adj, rows, values = self._neighbors(plan, (projected, projected), edge_index, None, loops)
        weight = edge_weight if values is None else values
        weight = None if weight is None else checked_weight(weight, adj, rows)
        if not normalize:
            if weight is not None and not rows.requires_grad:  # or else PyG saves it too
                weight = snapshot(weight)
            out = self._nodes_back(aggregate(adj, rows, plan.reduce, weight))
            out = out if weight is None else out.to(x.dtype)
            return out if bias is None else with_bias(out.add, bias, out)

        weight = None if weight is None else weight.to(accumulator(rows.dtype))
        if loops and weight is not None:
            # As in PyG, `improved` has no effect without edge weights, and a matrix's loops grow.
            fill = 2.0 if self.improved else 1.0
            weight = with_loop_weights(adj, weight, fill, adds=values is not None)
        adj = adj.with_loops() if loops else adj
        scale = inverse_root_degree(adj, weight, rows)
        alike = rows.dtype == x.dtype == (x if bias is None else bias).dtype
        if alike and weight is None and plan.takes_epilogue and rows.dim() == 2:
            message = Message("copy", Operand(rows, SOURCE), weight=Operand(scale, SOURCE))
            return spmm(adj, message, plan.reduce, Epilogue(scale, bias))

        by, factors = SOURCE, scale
        if weight is not None:
            operands = Operand(weight[:, None], EDGE), Operand(scale[:, None], SOURCE)
            by, factors = EDGE, _primitives.sddmm(adj, Message("mul", *operands)).squeeze(1)
        # The target's factor is not negative, so it can follow any reduction.
        out = self._nodes_back(aggregate(adj, rows, plan.reduce, factors, by))
        scale = scale.to(x.dtype).view(-1, *[1] * (out.dim() - 1 - self.node_dim % out.dim()))
        if bias is None:
            return out * scale
        return with_bias(lambda bias: bias.addcmul(out, scale), bias, out)

    def _cached(
        self, plan: Plan, x: Tensor, edge_index: Any, edge_weight: Any, dtype: torch.dtype
    ) -> Any:
        """The normalized edges of the first call, in PyG's form, which its code may read too."""
        if self._cached_edge_index is None:
            adj, _, values = self._neighbors(plan, (x, x), edge_index, None)
            weight = None if edge_weight is None else checked_weight(edge_weight, adj, x)
            edge_index, _, weight = for_pyg(edge_index, None, weight)
            nodes, wide = adj.check().size(TARGET), accumulator(dtype)

            def normalize() -> Any:
                options = self.improved, self.add_self_loops, self.flow, wide
                edges, norm = gcn_norm(edge_index.clone(), weight, nodes, *options)
                return edges, norm.to(dtype) if values is None else None

            self._cached_edge_index = modes.outside_inference(normalize)
        return self._cached_edge_index
