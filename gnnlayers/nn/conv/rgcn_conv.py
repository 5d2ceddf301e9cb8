"""`RGCNConv` and `FastRGCNConv`."""

from typing import Any

import torch
import torch_geometric.nn
import torch_geometric.typing
from torch import Tensor

from gnnlayers import _primitives
from gnnlayers._backend import autocast, check_factor, check_float, check_tensor, dense, snapshot
from gnnlayers._primitives import with_bias
from gnnlayers.graph import TARGET, Graph, index_csr, typed_csr
from gnnlayers.nn._adjacency import for_pyg, is_matrix, types_on, with_types
from gnnlayers.nn._pyg import FusedConv, Plan

__all__ = ["FastRGCNConv", "RGCNConv"]

Nodes = Tensor | None  # features, ids, or None for all ids in turn


class RGCNConv(FusedConv, torch_geometric.nn.RGCNConv):
    """The relational graph convolution, with PyG's constructor:

        out[i] = x[i] @ root + bias + sum over r of AGGR over edges (j, r, i) of x[j] @ weight[r]

    `aggr` (mean, sum, min or max) acts for each relation apart, on features before the matrix and
    on ids after the lookup. A relation without an edge into a node adds 0.

    >>> conv = RGCNConv(8, 4, num_relations=2)
    >>> conv(torch.randn(3, 8), torch.tensor([[0, 1], [1, 2]]), torch.tensor([0, 1])).shape
    torch.Size([3, 4])
    """

    _takes_ids_and_explainers = True

    def forward(
        self,
        x: Nodes | tuple[Nodes, Tensor],
        edge_index: Tensor | Graph,
        edge_type: Tensor | None = None,
        *,
        edge_type_ptr: Tensor | None = None,
        edge_weight: Tensor | None = None,
    ) -> Tensor:
        """
        Args:
            x: Features [N, in_channels], integer ids [N] below `in_channels`, None for the ids
                0 to `in_channels - 1`, or a pair of these for sources and targets.
            edge_index: Integers [2, E], a `Graph`, or a sparse `adj_t`, perhaps of the types.
            edge_type: Integers [E]. Not needed with a `Graph` that has them.
            edge_type_ptr: In place of `edge_type`, for edges sorted by type: relation r has edges
                `edge_type_ptr[r]:edge_type_ptr[r + 1]`.
            edge_weight: [E], differentiable. It scales each message; a mean still divides by the
                number of edges.
        """
        senders = x[0] if isinstance(x, tuple) and x else x
        plan = self._plan(senders, edge_index, edge_type_ptr=edge_type_ptr, edge_weight=edge_weight)
        if plan is None:
            return self._unfused(x, edge_index, edge_type)

        edge_index, edge_type = with_types(edge_index, self.flow, edge_type)
        source, target = self._checked_nodes(x)
        sources = self.in_channels_l if source is None else source.shape[0]
        targets = self.in_channels_l if target is None else target.shape[0]
        size = (targets, sources) if plan.reverse else (sources, targets)
        device = self.weight.device
        given = edge_index, types_on(device, edge_type), size, self.num_relations, device
        adj = typed_csr(
            "edge_index", *given, "x", plan.reverse, edge_type_ptr=edge_type_ptr, resize=False
        )
        if edge_weight is not None:
            check_float("edge_weight", edge_weight, (adj.num_edges,), device)
        if (explained := self._explained_edges()) is not None:
            check_float("edge_mask", explained, (adj.num_edges,), device)
            edge_weight = explained if edge_weight is None else edge_weight * explained

        if source is None or not source.is_floating_point():
            if source is not None:
                source = index_csr("x", source, (None,), self.weight.shape[1], device).index(TARGET)
            out = _primitives.relational_lookup(
                adj, source, self.weight, self.comp, plan.reduce, edge_weight
            )
        else:
            weight, root = self._relation_weights(), self.root
            has_root = source is target and root is not None
            if not (has_root and root.requires_grad):  # or else PyG too saves x itself
                source = snapshot(source, weight, edge_weight, self.bias)
            if has_root and edge_weight is None:
                whole = _primitives.with_root_weight(
                    adj, source, weight, root, self.bias, plan.reduce
                )
                if whole is not None:
                    return whole
            out = _primitives.relational_sum(adj, source, weight, plan.reduce, edge_weight)
        if out.shape[0] < targets:  # a Graph of inferred size ends at its last edge's node
            out = torch.nn.functional.pad(out, (0, 0, 0, targets - out.shape[0]))
        return self._add_own(out.to(self.weight.dtype), target)

    def _is_beyond_pyg(self, plan: Plan, x: Any, edge_index: Any) -> bool:
        return bool(self.explain) or is_matrix(edge_index)

    def _checked_nodes(self, x: Any) -> tuple[Nodes, Nodes]:
        source, target = x if isinstance(x, tuple) and len(x) == 2 else (x, x)
        if isinstance(x, tuple) and target is None:
            raise ValueError("x[1] must be a tensor: it gives the number of targets")
        shared, source, weight, root = source is target, dense(source), self.weight, self.root
        target = source if shared else dense(target)
        ends = [(source, self.in_channels_l), (target, None if root is None else root.shape[0])]
        for nodes, width in ends[:1] if shared and ends[0][1] == ends[1][1] else ends:
            if nodes is not None:
                check_tensor("x", nodes, weight.device)
            if nodes is not None and nodes.is_floating_point():
                check_factor("x", nodes, (None, width), weight)
            elif self.num_blocks is not None:
                raise ValueError("x must hold features: num_blocks does not support ids or None")
        return source, target

    def _relation_weights(self) -> Tensor:
        weight, comp = self.weight, self.comp
        return weight if comp is None else (comp @ weight.flatten(1)).unflatten(1, weight.shape[1:])

    def _add_own(self, out: Tensor, target: Nodes) -> Tensor:
        root, bias = self.root, self.bias
        if root is None:
            return out if bias is None else out + bias
        if target is not None and target.is_floating_point():
            rows = autocast(target)
            if bias is None:
                return out + rows @ root
            return out + with_bias(lambda bias: bias.addmm(rows, root), bias, rows)
        if target is not None:
            own = _primitives.gather(
                index_csr("x", target, (None,), root.shape[0], root.device), root
            )
        elif root.shape[0] >= out.shape[0]:
            own = root if root.shape[0] == out.shape[0] else root[: out.shape[0]]
        else:
            raise ValueError(f"x=None needs {out.shape[0]} target ids, got {root.shape[0]}")
        return out + own if bias is None else out + own + bias

    def _unfused(self, x: Any, edge_index: Any, edge_type: Tensor | None) -> Tensor:
        if isinstance(edge_index, Graph) and edge_type is None:
            edge_type = edge_index.edge_type
        edge_index, _, edge_type = for_pyg(edge_index, None, edge_type)
        source, target = x if isinstance(x, tuple) else (x, x)
        if not (
            torch_geometric.typing.WITH_SEGMM
            and self._stock is torch_geometric.nn.RGCNConv
            and self.num_bases is None
            and self.num_blocks is None
            and all(isinstance(value, Tensor) for value in (source, target, edge_index, edge_type))
            and source.is_floating_point()
        ):
            return super().forward(x, edge_index, edge_type)

        # With pyg-lib installed, PyG may aggregate over all relations at once: another formula.
        out = source.new_zeros(target.shape[0], self.out_channels)
        size = source.shape[0], target.shape[0]
        for relation, weight in enumerate(self.weight):
            edges = edge_index[:, edge_type == relation]
            out = out + self.propagate(edges, x=source, edge_type_ptr=None, size=size) @ weight
        return self._add_own(out, target)


class FastRGCNConv(RGCNConv, torch_geometric.nn.FastRGCNConv):
    """`RGCNConv` under PyG's other name. They differ only where they fall back to PyG's code."""

    def _is_beyond_pyg(self, plan: Plan, x: Any, edge_index: Any) -> bool:
        has_features = isinstance(x, Tensor) and x.is_floating_point()
        return not has_features or plan.reduce in ("min", "max") or is_matrix(edge_index)
