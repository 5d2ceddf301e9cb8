"""`GeneralizedRelationalConv`."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

from gnnlayers import _primitives
from gnnlayers._backend import (
    as_choice,
    as_factor,
    autocast,
    check_factor,
    check_shape,
    fall_back,
    modes,
    reshaped_result,
)
from gnnlayers._primitives import Factors
from gnnlayers.graph import CSR, Graph, typed_csr
from gnnlayers.nn._children import is_unhooked
from gnnlayers.nn.conv._neighbor_conv import checked_weight

__all__ = ["GeneralizedRelationalConv"]

_COMBINES = {"distmult": "mul", "transe": "add", "rotate": "rotate"}


class GeneralizedRelationalConv(nn.Module):
    """One step of the generalized Bellman-Ford iteration of NBFNet and ULTRA, with their
    constructor and state dict:

        messages[i] = boundary[i], and for each edge (j, r, i): w * MESSAGE(input[j], relation[r])
        out[i] = activation(layer_norm(linear([input[i], AGGREGATE(messages[i])])))

    Args:
        input_dim: D, the width of the input and of a relation.
        output_dim: The width of the result.
        num_relation: The number of edge types. Projected relations bring their own.
        query_input_dim: The width of a query.
        message_func: distmult (the product), transe (the sum) or rotate (the complex product).
        aggregate_func: sum, mean, max, min or pna.
        layer_norm: Whether to normalize the result.
        activation: A name in `torch.nn.functional`, a callable, or None.
        dependent: Whether the relations are a linear map of the query. By default they are, unless
            they are projected.
        project_relations: Whether they are an MLP of `self.relation`, a tensor [B, R, D] that the
            model assigns before each call. With neither option, they are an embedding.
        flow: source_to_target sends messages from row 0 to row 1, target_to_source the other way.

    >>> conv = GeneralizedRelationalConv(8, 4, num_relation=2, query_input_dim=8)
    >>> state, query = torch.randn(5, 3, 8), torch.randn(5, 8)
    >>> conv(state, query, state, torch.tensor([[0, 1], [1, 2]]), torch.tensor([0, 1])).shape
    torch.Size([5, 3, 4])
    """

    def __init__(
        self,
        input_dim: int,
        output_dim: int,
        num_relation: int,
        query_input_dim: int,
        message_func: str = "distmult",
        aggregate_func: str = "pna",
        layer_norm: bool = False,
        activation: str | Callable[[Tensor], Tensor] | None = "relu",
        dependent: bool | None = None,
        project_relations: bool = False,
        *,
        flow: str = "source_to_target",
    ) -> None:
        super().__init__()
        message_func = as_choice("message_func", message_func, _COMBINES)
        aggregate_func = as_choice(
            "aggregate_func", aggregate_func, ("sum", "mean", "max", "min", "pna")
        )
        flow = as_choice("flow", flow, ("source_to_target", "target_to_source"))
        if message_func == "rotate" and input_dim % 2:
            raise ValueError(f"input_dim must be even for message_func='rotate', got {input_dim}")
        function = (
            getattr(functional, activation, "") if isinstance(activation, str) else activation
        )
        if function is not None and not callable(function):
            raise ValueError(
                "activation must be a name in torch.nn.functional, a callable or None, "
                f"got {activation!r}"
            )

        self.input_dim, self.output_dim = input_dim, output_dim
        self.num_relation, self.query_input_dim = num_relation, query_input_dim
        self.message_func, self.aggregate_func, self.flow = message_func, aggregate_func, flow
        self.dependent = not project_relations if dependent is None else dependent
        self.project_relations = project_relations

        self.layer_norm = nn.LayerNorm(output_dim) if layer_norm else None
        self.activation: Any = function
        self.linear = nn.Linear((13 if aggregate_func == "pna" else 2) * input_dim, output_dim)
        self.relation: Any
        if self.dependent:
            self.relation_linear = nn.Linear(query_input_dim, num_relation * input_dim)
        elif project_relations:
            self.relation = None
            self.relation_projection = nn.Sequential(
                nn.Linear(input_dim, input_dim), nn.ReLU(), nn.Linear(input_dim, input_dim)
            )
        else:
            self.relation = nn.Embedding(num_relation, input_dim)

    def forward(
        self,
        input: Tensor,
        query: Tensor,
        boundary: Tensor,
        edge_index: Tensor | Graph,
        edge_type: Tensor | None = None,
        size: tuple[int, int] | None = None,
        edge_weight: Tensor | None = None,
    ) -> Tensor:
        """
        Args:
            input: [B, N, D], with any strides.
            query: [B, query_input_dim].
            boundary: [B, N, D], one more message for each node.
            edge_index: Integers [2, E], or a `Graph`.
            edge_type: Integers [E], unless the `Graph` has them.
            size: (N, N), if given.
            edge_weight: [E], differentiable. It scales a message but leaves the degree alone.

        Returns:
            [B, N, output_dim].
        """
        like = getattr(self.linear, "weight", input)
        rows = as_factor("input", input, (None, None, self.input_dim), like)
        batch, nodes, _ = rows.shape
        check_factor("boundary", boundary, rows.shape, like)
        if size is not None and not (isinstance(size, (tuple, list)) and list(size) == [nodes] * 2):
            raise ValueError(f"size must be ({nodes}, {nodes}) like input, got {size}")
        relation = self._relations(query, batch, like)
        given = edge_index, edge_type, (nodes, nodes), relation.shape[1], rows.device
        adj = typed_csr("edge_index", *given, "input", self.flow == "target_to_source")
        weight = None if edge_weight is None else checked_weight(edge_weight, adj, rows)
        return self._step(adj, rows, relation, boundary, weight)

    def _step(
        self,
        adj: CSR,
        input: Tensor,
        relation: Tensor,
        boundary: Tensor,
        weight: Tensor | None = None,
        degree: Any = None,
        scalers: Tensor | None = None,
    ) -> Tensor:
        """`forward` on checked arguments. `adj` may be a part of a graph, whose targets are its
        first sources. They then have that `degree`, and the whole graph's `scalers`."""
        dtype = getattr(self.linear, "weight", input).dtype
        if degree is None and self.aggregate_func != "sum":
            degree = _primitives.degrees(adj)
        operands = autocast(input), relation, weight
        kind = _COMBINES[self.message_func], self.aggregate_func
        features = _primitives.rspmm(
            adj, *operands, *kind, boundary=autocast(boundary), degree=degree
        )
        out = self._mapped(features, degree, adj.num_edges, scalers)
        return self._activated(out.to(dtype), *features.shape[:2])

    def _relations(self, query: Tensor, batch: int, like: Tensor) -> Tensor:
        if self.dependent:
            check_factor("query", query, (batch, self.query_input_dim), like)
            return self.relation_linear(query).view(batch, self.num_relation, self.input_dim)
        if not self.project_relations:
            return autocast(self.relation.weight).expand(batch, -1, -1)
        if self.relation is None:
            raise ValueError("relation is missing: assign it [B, R, input_dim] before each call")
        check_factor("relation", self.relation, None, like)
        shape = (batch, None, self.input_dim)
        check_shape("relation", self.relation, shape[1:] if self.relation.dim() == 2 else shape)
        return self.relation_projection(self.relation).expand(batch, -1, -1)

    def _mapped(
        self, features: Tensor, degree: Tensor, edges: int, scalers: Tensor | None
    ) -> Tensor:
        """`linear` of the input and the aggregate, as [B * N, output_dim]."""
        linear, principal = self.linear, self.aggregate_func == "pna"
        if is_unhooked(linear, nn.Linear):
            weight = autocast(linear.weight)
            bias = None if linear.bias is None else autocast(linear.bias)
            if principal:
                return _primitives.scaled_linear(features, degree, edges, weight, bias, scalers)
            return _primitives.segment_matmul(Factors(features.flatten(0, 1), weight.T, bias), None)
        if principal:
            fall_back(
                type(self).__name__, "linear is hooked or replaced, and needs its whole input"
            )
            own, statistics = features.tensor_split([self.input_dim], 2)
            scaled = statistics.unflatten(2, (4, -1)).mT[..., None]
            scales = _primitives.degree_scalers(degree, own.dtype).to(own.dtype)
            scaled = scaled * scales[:, None, None]
            features = torch.cat([own, scaled.flatten(2)], 2)
        return linear(features).flatten(0, 1)

    def _activated(self, out: Tensor, batch: int, nodes: int) -> Tensor:
        norm, activation, width = self.layer_norm, self.activation, out.shape[1]
        # A replaced `linear` may have saved its result.
        reshape = reshaped_result if is_unhooked(self.linear, nn.Linear) else torch.reshape
        if (
            norm is not None
            and is_unhooked(norm, nn.LayerNorm)
            and norm.bias is not None
            and norm.normalized_shape == (width,)
            and 0 < width <= _primitives.WIDEST_NORM
            and not modes.is_transformed()
        ):
            relu = activation is functional.relu
            out = _primitives.layer_norm(out, norm.weight, norm.bias, norm.eps, relu)
            norm, activation = None, None if relu else activation
        out = reshape(out, (batch, nodes, width))
        out = out if norm is None else norm(out)
        return out if activation is None else activation(out)

    def extra_repr(self) -> str:
        return f"message_func={self.message_func}, aggregate_func={self.aggregate_func}"
