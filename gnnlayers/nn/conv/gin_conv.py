"""`GINConv` and `GINEConv`."""

import torch
import torch_geometric.nn
from torch import Tensor

from gnnlayers._backend import cast, check_shape, check_tensor, dense, snapshot
from gnnlayers._primitives import Epilogue, Message, Operand, aggregate, broadcast, spmm
from gnnlayers.graph import EDGE, SOURCE, Graph
from gnnlayers.nn._adjacency import for_pyg, with_features
from gnnlayers.nn._pyg import Plan
from gnnlayers.nn.conv._neighbor_conv import NeighborConv, Pair, Size, as_pair, checked_weight

__all__ = ["GINConv", "GINEConv"]


def _add_own(out: Tensor, target: Tensor | None, eps: Tensor) -> Tensor:
    return out if target is None else torch.addcmul(out, dense(target), 1 + eps)


def _kernel_adds_own(plan: Plan, pair: Pair, rows: Tensor, eps: Tensor) -> bool:
    alike = (eps.shape, eps.dtype, eps.device) == ((1,), rows.dtype, rows.device)
    return alike and plan.takes_epilogue and pair[1] is pair[0] and rows.dim() == 2


class GINConv(NeighborConv, torch_geometric.nn.GINConv):
    """The graph isomorphism network's layer, with PyG's constructor:

        out[i] = nn((1 + eps) * x[i] + AGGR over edges (j, i) of x[j])

    >>> GINConv(torch.nn.Linear(8, 4))(torch.randn(3, 8), torch.tensor([[0, 1], [1, 2]])).shape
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
        """The arguments are those of `SAGEConv`."""
        pair = as_pair(x)
        if (plan := self._plan(pair[0], edge_index, edge_weight=edge_weight)) is None:
            return super().forward(x, *for_pyg(edge_index, size)[:2])
        (adj, rows, weight), eps = self._neighbors(plan, pair, edge_index, size), self.eps
        weight = weight if edge_weight is None else checked_weight(edge_weight, adj, rows, weight)
        if weight is None and _kernel_adds_own(plan, pair, rows, eps):
            own = Epilogue(addend=rows, eps=eps)
            return self.nn(spmm(adj, Message("copy", Operand(rows, SOURCE)), plan.reduce, own))
        rows = snapshot(rows, weight) if plan.reduce in ("min", "max") else rows
        out = self._nodes_back(aggregate(adj, rows, plan.reduce, weight))
        return self.nn(_add_own(out, pair[1], eps))


class GINEConv(NeighborConv, torch_geometric.nn.GINEConv):
    """`GINConv` with edge features, with PyG's constructor. No message is ever stored:

        out[i] = nn((1 + eps) * x[i] + AGGR over edges e = (j, i) of relu(x[j] + lin(edge_attr[e])))

    >>> conv = GINEConv(torch.nn.Linear(8, 4), edge_dim=5)
    >>> conv(torch.randn(3, 8), torch.tensor([[0, 1], [1, 2]]), torch.randn(2, 5)).shape
    torch.Size([3, 4])
    """

    def forward(
        self,
        x: Tensor | Pair,
        edge_index: Tensor | Graph,
        edge_attr: Tensor | None = None,
        size: Size = None,
        *,
        edge_weight: Tensor | None = None,
    ) -> Tensor:
        """`edge_attr` is [*, E, edge_dim], or as wide as `x`. The others are as in `SAGEConv`."""
        pair = as_pair(x)
        if (plan := self._plan(pair[0], edge_index, edge_weight=edge_weight)) is None:
            edge_index, size, edge_attr = for_pyg(edge_index, size, edge_attr, self.node_dim)
            return super().forward(x, edge_index, edge_attr, size)
        edge_index, edge_attr = with_features(edge_index, self.flow, edge_attr)
        (adj, rows, _), lin, eps = self._neighbors(plan, pair, edge_index, size), self.lin, self.eps
        weight = None if edge_weight is None else checked_weight(edge_weight, adj, rows)

        check_tensor("edge_attr", edge_attr := dense(edge_attr), rows.device)
        features = self._nodes_first("edge_attr", edge_attr if lin is None else lin(edge_attr))
        if lin is None and features.shape[-1] != rows.shape[-1]:
            raise ValueError(
                f"edge_attr must have {rows.shape[-1]} channels like x, got {features.shape[-1]}; "
                "or set edge_dim"
            )
        rows = snapshot(rows, features, weight, eps)
        if lin is None:  # not of a data set's own, which would take a row for each edge
            features = snapshot(features)
        if features.shape[0] == 1:
            features = features.expand(adj.num_edges, *features.shape[1:])
        check_shape("edge_attr", features, (adj.num_edges, *features.shape[1:]))
        alike = features.dtype == rows.dtype and features.shape[1:] == rows.shape[1:]
        adds_own = alike and _kernel_adds_own(plan, pair, rows, eps)

        def run(lhs: Tensor, rhs: Tensor, shape: list[int]) -> Tensor:
            operands = Operand(lhs, SOURCE), Operand(rhs, EDGE), Operand.weighting(weight, lhs)
            own = Epilogue(addend=lhs, eps=eps) if adds_own else Epilogue()
            return spmm(adj, Message("add_relu", *operands), plan.reduce, own, shape=shape)

        dtype = torch.promote_types(rows.dtype, features.dtype)
        out = broadcast(("x", "edge_attr"), cast(rows, dtype), cast(features, dtype), run)
        return self.nn(out if adds_own else _add_own(self._nodes_back(out), pair[1], eps))
