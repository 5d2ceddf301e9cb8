"""What GATConv, GATv2Conv and TransformerConv share: heads, batches, self-loops and weights."""

import math
from typing import Any

import torch
from torch import Tensor
from torch_geometric import EdgeIndex, __version__

from gnnlayers._backend import (
    cast,
    check_factor,
    check_shape,
    check_tensor,
    dense,
    modes,
    reshaped_result,
    snapshot,
)
from gnnlayers._primitives import Operands, attention, check_rate, scatter, with_bias
from gnnlayers.graph import CSR, as_csr
from gnnlayers.nn._adjacency import as_edge_index, is_matrix, matrix_like
from gnnlayers.nn._children import is_unhooked
from gnnlayers.nn._pyg import FusedConv, Plan
from gnnlayers.nn.conv._neighbor_conv import Pair, Size, graph_size

FILLS = {"add": "sum", "sum": "sum", "mean": "mean", "min": "min", "max": "max"}
_FALSE_ASKS_TOO = __version__.startswith("2.7.")  # for the GATs' weights


class AttentionConv(FusedConv):
    """Goes before such a PyG layer in a layer's bases.

    Leading batch axes become more heads: rows are then [nodes or edges, batch * heads, channels].
    """

    heads: int
    out_channels: int
    concat: bool
    dropout: float
    training: bool

    def _why_unfused(self, x: Any, edge_index: Any) -> str | None:
        fill = self.__dict__.get("fill_value")
        if isinstance(fill, str) and fill not in FILLS and getattr(self, "edge_dim", None):
            return f"fill_value={fill!r} is not sum, mean, min or max"
        return super()._why_unfused(x, edge_index)

    def _is_beyond_pyg(self, plan: Plan, x: Any, edge_index: Any) -> bool:
        return isinstance(x, Tensor) and x.dim() > 2

    def _graph_of(self, plan: Plan, pair: Pair, edge_index: Any, size: Size) -> CSR:
        """For a primitive to run on."""
        source, target = pair
        for x in pair[:1] if target is None or target is source else pair:
            if not isinstance(x, Tensor):  # it may be sparse, as in PyG
                raise TypeError(f"x must hold tensors, got {type(x).__name__}")
            if x.dim() < 2 or x.shape[:-2] != source.shape[:-2]:
                raise ValueError(
                    f"x must have shape [*, nodes, channels] with one batch, got {list(x.shape)}"
                )
        counts = source.shape[-2], None if target is None else target.shape[-2]
        nodes, sorts = graph_size(plan, counts, edge_index, size), 1 + torch.is_grad_enabled()
        hints = plan.reverse, sorts, self.__dict__.get("add_self_loops", False)
        return as_csr("edge_index", edge_index, nodes, source.device, "x", *hints)

    def _rows(self, x: Tensor, batch: torch.Size) -> Tensor:
        """Of [*batch, rows, columns]; without those axes, the batch shares it."""
        if not batch:
            return x
        shape = x.shape[-2], self.heads * math.prod(batch), x.shape[-1] // self.heads
        return x.expand(*batch, -1, -1).movedim(-2, 0).reshape(shape)

    def _options(self, plan: Plan, batch: torch.Size) -> dict[str, Any]:
        """Of `attention`."""
        check_rate(self.dropout)
        heads, dropout = self.heads * math.prod(batch), self.dropout if self.training else 0.0
        return {"heads": heads, "dropout": dropout, "reduce": plan.reduce}

    def _joined(self, out: Tensor, batch: torch.Size) -> Tensor:
        """The inverse of `_rows`, with the heads side by side or averaged."""
        averages = not self.concat and self.heads > 1
        if not batch and not averages:
            return out
        out = out.reshape(out.shape[0], *batch, self.heads, self.out_channels).movedim(0, -3)
        if averages:
            return out.contiguous().mean(-2)
        return reshaped_result(out.contiguous(), (*out.shape[:-2], self.heads * self.out_channels))

    def _weights(self, weights: Tensor, batch: torch.Size, dtype: torch.dtype) -> Tensor:
        if batch:
            weights = weights.unflatten(1, (*batch, self.heads)).movedim(0, -2).contiguous()
        return weights.to(dtype)


class LoopedAttentionConv(AttentionConv):
    """The two GATs, which give each node exactly one loop."""

    add_self_loops: bool
    negative_slope: float
    fill_value: Any
    res: Any
    lin_edge: Any
    bias: Any

    def _looped(self, adj: CSR, edge_attr: Tensor | None) -> tuple[CSR, Tensor | None]:
        """`edge_attr` is [*, E, channels]."""
        if not self.add_self_loops:
            return adj, edge_attr
        looped = adj.with_loops()
        if edge_attr is None:
            return looped, None
        fill, loops = self.fill_value, looped.num_edges - adj.num_edges
        shape = *edge_attr.shape[:-2], loops, edge_attr.shape[-1]
        if isinstance(fill, str):
            own = _over_others(adj, edge_attr.movedim(-2, 0), FILLS[fill])[:loops]
            own = own.movedim(0, -2)
        elif isinstance(fill, Tensor):
            # A vector is one loop's features, unless those are a single number.
            own = fill.to(edge_attr)
            own = (own[:, None] if own.dim() == 1 and shape[-1] == 1 else own).expand(shape)
        else:
            own = edge_attr.new_full(shape, 1 if fill is None else fill)
        return looped, torch.cat([edge_attr, own], -2)

    def _residual(self, target: Tensor | None) -> Tensor | None:
        """Call it before the other children, as PyG does: a lazy one draws its values in turn."""
        return None if self.res is None or target is None else self.res(target)

    def _projected_edges(self, edge_attr: Tensor, looped: CSR) -> Tensor:
        """`lin_edge(edge_attr)`. A child that could tell does not get the dropped loops' rows."""
        if not self.add_self_loops or is_unhooked(self.lin_edge) or not modes.can_read(edge_attr):
            return self.lin_edge(edge_attr)
        kept = _present_edges(looped)[0]
        rows = self.lin_edge(edge_attr.index_select(-2, kept))
        return rows.new_zeros(*edge_attr.shape[:-1], rows.shape[-1]).index_copy(-2, kept, rows)

    def _result(
        self,
        plan: Plan,
        score: str,
        operands: Operands,
        batch: torch.Size,
        residual: Tensor | None,
        edge_index: Any,
        looped: CSR,
        dtype: torch.dtype,
        asked: bool | None,
    ) -> Any:
        """`asked` is the call's `return_attention_weights`."""
        with_weights = bool(asked) or (_FALSE_ASKS_TOO and asked is False)
        bias, one_row = self.bias, (self.concat or self.heads == 1) and not batch
        if bias is not None and bias.dtype == operands.value.dtype and one_row:
            others: Any = [*operands][:-1]  # a list, which torch 2.8 can compile
            operands, bias = Operands(*[*others, bias]), None
        options: Any = dict(self._options(plan, batch), with_weights=with_weights)
        attended = attention(looped, score, operands, self.negative_slope, **options)
        out = self._joined(cast(attended.out, dtype), batch)
        if residual is not None:
            out = out + residual
        if bias is not None:
            out = with_bias(out.add, bias, out)
        if not with_weights:
            return out
        index, weights = self._weighted_edges(edge_index, looped, attended.applied.to(dtype))
        return out, (index, self._weights(weights, batch, dtype))

    def _weighted_edges(
        self, edge_index: Any, looped: CSR, weights: Tensor
    ) -> tuple[Tensor, Tensor]:
        """The edges that were attended to, in the form that they came in, and their weights."""
        if not self.add_self_loops and not is_matrix(edge_index):
            return as_edge_index(edge_index), weights
        kept, index = _present_edges(looped)
        if is_matrix(edge_index):
            matrix, order = matrix_like(edge_index, index, weights.index_select(0, kept))
            return matrix, weights.index_select(0, kept[order])
        if isinstance(edge_index, Tensor):
            index = index.to(edge_index.dtype)
        if isinstance(edge_index, EdgeIndex):
            index = EdgeIndex(index, sparse_size=(looped.sizes["source"], looped.sizes["target"]))
        return index, weights.index_select(0, kept)


def _over_others(adj: CSR, edge_attr: Tensor, reduce: str) -> Tensor:
    """Reduces the edges that are no loops, for each node of row 1 whatever the direction."""
    mask = adj.part("others", lambda: adj.indices["source"] != adj.indices["target"])
    others = adj.view(("target",), mask if adj.mask is None else mask & adj.mask)
    return scatter(others, snapshot(edge_attr) if reduce in ("min", "max") else edge_attr, reduce)


def _present_edges(looped: CSR) -> tuple[Tensor, Tensor]:
    """The numbers and the `edge_index` of the edges that `with_loops` did not drop."""
    source, target = looped.indices["source"], looped.indices["target"]
    kept = looped.part("present", lambda: ((source | target) >= 0).nonzero()[:, 0])
    return kept, torch.stack([source, target]).index_select(1, kept).long()


def checked_edge_attr(edge_attr: Any, edges: int, batch: torch.Size, lin_edge: Any) -> Tensor:
    """[E, channels] or [*batch, E, channels]; a vector is one channel."""
    check_tensor("edge_attr", edge_attr := dense(edge_attr))
    if edge_attr.dim() == 1:
        edge_attr = edge_attr[:, None]
    shape = (edges, None) if edge_attr.dim() <= 2 else (*batch, edges, None)
    check_shape("edge_attr", edge_attr, shape)
    if is_unhooked(lin_edge):
        weight = lin_edge.weight
        check_factor("edge_attr", edge_attr, (*shape[:-1], weight.shape[1]), weight)
    return edge_attr
