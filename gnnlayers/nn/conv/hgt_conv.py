"""`HGTConv`."""

from itertools import accumulate
from typing import Any

import torch
import torch_geometric.nn
from torch import Tensor

from gnnlayers._backend import autocast, check_shape, check_tensor, dense
from gnnlayers._primitives import Operands, attention, pair_products
from gnnlayers.graph import SOURCE, Block, Graph, joined_csr, with_pairs
from gnnlayers.nn._adjacency import for_pyg, unpacked
from gnnlayers.nn._children import is_unhooked, unhooked_parameters
from gnnlayers.nn._pyg import FusedConv
from gnnlayers.nn.dense import HeteroLinear

__all__ = ["HGTConv"]

EdgeType = tuple[str, str, str]


def _mixed(x: Tensor, out: Tensor, share: Tensor) -> Tensor:
    if x.dtype == out.dtype == share.dtype:
        return torch.lerp(x, out, share)  # in half the launches
    return torch.addcmul(share * out, 1 - share, x)


class HGTConv(FusedConv, torch_geometric.nn.HGTConv):
    """The heterogeneous graph transformer, with PyG's constructor. For each head, with one softmax
    over the edges e = (j, r, i) of all relations:

        score[e] = query[i] . (key[j] @ k_rel[r]) * p_rel[r] / sqrt(channels)
        out[i] = out_lin(gelu(sum of softmax(score)[e] * value[j] @ v_rel[r])), mixed with x[i]

    >>> conv = HGTConv(8, 4, (["a", "b"], [("a", "to", "b")]), heads=2)
    >>> x_dict = {"a": torch.randn(2, 8), "b": torch.randn(3, 8)}
    >>> conv(x_dict, {("a", "to", "b"): torch.tensor([[0, 1], [1, 2]])})["b"].shape
    torch.Size([3, 4])
    """

    def forward(
        self, x_dict: dict[str, Tensor], edge_index_dict: dict[EdgeType, Tensor | Graph]
    ) -> dict[str, Tensor]:
        """
        Args:
            x_dict: [nodes, in_channels] for each node type.
            edge_index_dict: Integers [2, E], a `Graph` or a sparse `adj_t`, for any of the
                relations in any order.

        Returns:
            [nodes, out_channels] for each of those node types that is a relation's target.
        """
        for edge_type in edge_index_dict:
            if edge_type not in self.edge_types_map:
                raise KeyError(f"edge_index_dict has {edge_type}, which the metadata lacks")
        graphs = {key: edge_index_dict[key] for key in self.edge_types if key in edge_index_dict}
        unusual = [g for g in graphs.values() if not isinstance(g, (Tensor, Graph))]
        first = next(iter(x_dict.values())) if x_dict else None
        plan = self._plan(first, unusual[0] if unusual else None)
        if plan is None:
            return super().forward(x_dict, {key: for_pyg(g)[0] for key, g in graphs.items()})

        features = self._with_missing_types(x_dict)
        projected = self.kqv_lin(features)
        if not projected:
            return {}
        counts = [rows.shape[0] for rows in projected.values()]
        parts = list(projected.values())
        rows = autocast(parts[0] if len(parts) == 1 else torch.cat(parts))
        by_key = dict(zip(projected, counts, strict=True))
        out = self._attended(rows, by_key, graphs, x_dict, plan.reduce)

        by_type = zip(projected, out.split(counts) if len(parts) > 1 else [out], strict=True)
        gelu = torch.nn.functional.gelu
        activated = {key: gelu(rows) for key, rows in by_type if key in self.dst_node_types}
        outs = dict(self.out_lin(activated))  # a hook may hold the child's own dictionary
        for key, rows in outs.items():
            if rows.shape[-1] == features[key].shape[-1]:
                outs[key] = _mixed(dense(features[key]), rows, self.skip[key].sigmoid())
        present = {key: outs[key] for key in projected if key in outs and key in x_dict}
        if absent := [rows.sum() for key, rows in outs.items() if key not in present]:
            zero = torch.stack(absent).sum()
            return {key: rows + zero.to(rows.dtype) for key, rows in present.items()}
        return present

    def _why_unfused(self, x: Any, edge_index: Any) -> str | None:
        if self.flow != "source_to_target":
            return "flow is target_to_source"
        for child in (self.k_rel, self.v_rel):
            kind = HeteroLinear if type(child) is HeteroLinear else torch_geometric.nn.HeteroLinear
            if (found := unhooked_parameters(child, kind)) is None or found[1] is not None:
                return "k_rel or v_rel is hooked or replaced"
        return super()._why_unfused(x, edge_index)

    def _with_missing_types(self, x_dict: dict[str, Tensor]) -> dict[str, Tensor]:
        """A type that the batch lacks gets no rows, and so its parameters zero gradients."""
        features = {}
        for key, lin in self.kqv_lin.lins.items():
            width = lin.weight.shape[1] if is_unhooked(lin) else None
            if key in x_dict:
                if getattr(x_dict[key], "layout", torch.strided) == torch.strided:
                    check_tensor(f"x_dict[{key!r}]", x_dict[key], self.k_rel.weight.device)
                check_shape(f"x_dict[{key!r}]", x_dict[key], (None, width))
                features[key] = x_dict[key]
            elif width is not None:
                features[key] = lin.weight.new_zeros(0, width)
        return features

    def _attended(
        self,
        rows: Tensor,
        counts: dict[str, int],
        graphs: dict[EdgeType, Any],
        given: Any,
        reduce: str,
    ) -> Tensor:
        """`rows` are all nodes' keys, queries and values."""
        starts = zip(counts, [*accumulate([0, *counts.values()])][:-1], strict=True)
        spans = {key: (start, counts[key]) for key, start in starts if key in given}
        blocks = []
        for edge_type in graphs:
            name = f"edge_index_dict[{edge_type}]"
            first, sources = spans.get(edge_type[0], (0, 0))
            second, targets = spans.get(edge_type[-1], (0, 0))
            blocks.append(
                Block(name, self.edge_types_map[edge_type], (first, second), (sources, targets))
            )
        heads, relations, nodes = self.heads, len(self.edge_types), rows.shape[0]
        edges_of = [unpacked(graph, self.flow)[0] for graph in graphs.values()]
        adj = joined_csr(edges_of, blocks, (nodes, nodes), relations, rows.device)

        width = self.out_channels // heads
        key_maps, value_maps = (
            child.weight.view(heads, relations, width, width).transpose(0, 1)
            for child in (self.k_rel, self.v_rel)
        )
        if relations:
            priors = torch.cat([self.p_rel["__".join(key)] for key in self.edge_types])
            key_maps = key_maps * priors[:, :, None, None]
        key, query, value = rows.split(self.out_channels, 1)
        keys = pair_products(adj, SOURCE, key, autocast(key_maps))
        operands = Operands(pair_products(adj, SOURCE, value, autocast(value_maps)), keys, query)
        adj = with_pairs(adj, "target", "source_pair")
        return attention(adj, "dot", operands, width**-0.5, heads, reduce=reduce).out
