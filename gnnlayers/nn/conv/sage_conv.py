"""`SAGEConv`."""

from functools import partial

import torch
import torch_geometric.nn
from torch import Tensor
from torch.nn import functional

from gnnlayers import _primitives
from gnnlayers._backend import autocast, dense, modes, snapshot
from gnnlayers._primitives import (
    Epilogue,
    Factors,
    Message,
    Operand,
    aggregate,
    spmm,
    suits_segment_matmul,
)
from gnnlayers.graph import CSR, SOURCE, Graph
from gnnlayers.nn._adjacency import for_pyg
from gnnlayers.nn._children import unhooked_parameters
from gnnlayers.nn._pyg import Plan
from gnnlayers.nn.conv._linears import check_input
from gnnlayers.nn.conv._neighbor_conv import NeighborConv, Pair, Size, as_pair, checked_weight

__all__ = ["SAGEConv"]


class SAGEConv(NeighborConv, torch_geometric.nn.SAGEConv):
    """GraphSAGE, with PyG's constructor:

        out[i] = lin_l(AGGR over edges (j, i) of x[j]) + lin_r(x[i])

    >>> SAGEConv(8, 4)(torch.randn(3, 8), torch.tensor([[0, 1], [1, 2]])).shape
    torch.Size([3, 4])
    """

    def forward(
        self,
        x: Tensor | Pair,
        edge_index: Tensor | Graph,
        size: Size = None,
        *,
        edge_weight: Tensor | None = None,
    ) -> Tensor:
        """
        Args:
            x: [*, N, in_channels], or a pair for sources and targets, whose second may be None.
            edge_index: Integers [2, E], a `Graph`, or a sparse `adj_t` of edge weights.
            size: The numbers of sources and targets, where nothing else gives them.
            edge_weight: [E], differentiable. It scales each message; a mean still divides by the
                number of edges.
        """
        source, target = as_pair(x)
        if (plan := self._plan(source, edge_index, edge_weight=edge_weight)) is None:
            return super().forward(x, *for_pyg(edge_index, size)[:2])
        if self.project and hasattr(self, "lin"):
            source = self.lin(source).relu()
        adj, rows, weight = self._neighbors(plan, (source, target), edge_index, size)
        weight = weight if edge_weight is None else checked_weight(edge_weight, adj, rows, weight)
        if plan.reduce in ("min", "max"):
            rows = self._to_save(rows, target, weight)

        own = target if self.root_weight else None
        if own is None or (out := self._in_place(plan, adj, rows, weight, own)) is None:
            out = self.lin_l(self._nodes_back(aggregate(adj, rows, plan.reduce, weight)))
            out = out if own is None else out + self.lin_r(own)
        return functional.normalize(out, dim=-1) if self.normalize else out

    def _to_save(self, x: Tensor, target: Tensor | None, other: Tensor | None) -> Tensor:
        """A snapshot of x, unless `lin_r` saves x itself."""
        weight = getattr(self.lin_r, "weight", None) if self.root_weight and x is target else None
        return x if weight is not None and weight.requires_grad else snapshot(x, other)

    def _in_place(
        self, plan: Plan, adj: CSR, x: Tensor, weight: Tensor | None, target: Tensor
    ) -> Tensor | None:
        """Adds the two terms up without a pass; None if something could tell that the two linear
        maps are not called."""
        if not (plan.for_speed and plan.nodes_first and x.dim() == target.dim() == 2):
            return None
        of_left = unhooked_parameters(self._modules.get("lin_l"))
        of_right = unhooked_parameters(self._modules.get("lin_r"))
        if of_left is None or of_right is None or of_right[1] is not None:
            return None
        (left, bias), right, reduce = of_left, of_right[0], plan.reduce
        target = target if target.layout == torch.strided else dense(target)
        for rows, own in ((x, left), (target, right)):
            if (rows.shape[1], rows.dtype, rows.device) != (own.shape[1], own.dtype, own.device):
                check_input(rows, own)

        # Multiplying first pays if the edges then carry much less. At equal widths it saves a pass
        # and a tensor, unless it makes a gradient go back along the edges that had no need to.
        carried, spared = x.shape[0] * left.shape[0], target.shape[0] * x.shape[1]
        tracked = x.requires_grad and torch.is_grad_enabled()
        first = plan.takes_epilogue and (2 * carried <= spared or (carried <= spared and tracked))
        if first:
            saved = x is target and right.requires_grad
            rows = x if saved or not left.requires_grad else snapshot(x, left)
        else:
            rows = aggregate(adj, x, reduce, weight)
            rows = autocast(rows) if modes.any_autocast() else rows
        if suits_segment_matmul(target, left, right):
            out, own = _primitives.grouped_matmul(
                [Factors(rows, left.T), Factors(target, right.T, bias)]
            )
        else:
            own = _primitives.with_bias(partial(functional.linear, target, right), bias, target)
            if not first:
                return own.addmm_(rows, (autocast(left) if modes.any_autocast() else left).T)
            out = functional.linear(rows, left)
        if first and weight is None:
            return spmm(adj, Message("copy", Operand(out, SOURCE)), reduce, Epilogue(addend=own))
        return own.add_(aggregate(adj, out, reduce, weight) if first else out)
