"""Moves work that reads one end of an edge to that end's nodes, which are fewer."""

from collections.abc import Iterable
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from gnnlayers._backend import modes, snapshot
from gnnlayers._compiler import dense
from gnnlayers._compiler.edges import Edges
from gnnlayers._compiler.expression import Expression, Joined, Leaf, Mapped, Pointwise
from gnnlayers._compiler.formula import input_of
from gnnlayers._compiler.lower import stored
from gnnlayers._compiler.program import SHARED
from gnnlayers._compiler.route import note
from gnnlayers.graph import EDGE

# A map of `x_j - x_i` is a difference of maps only from this width on. Narrower rows may be
# positions far from the origin, whose digits that would cancel.
_LEAST_DISTRIBUTED = 16
_MOST_UNROLLED = 4  # columns of a linear map that become products in the formula


def node_leaf(edges: Edges, value: Expression) -> Leaf | None:
    """If it is only a gather, of fewer rows than there are edges."""
    leaf = value.leaf if isinstance(value, Pointwise) else None
    if leaf is None or leaf.by in (EDGE, SHARED):
        return None
    # A record has to serve other sizes too.
    return leaf if modes.is_replayed() or len(leaf.data) <= edges.count else None


def safe_rows(edges: Edges, leaf: Leaf) -> Tensor:
    """A node without an edge gets the row of one that has. Its own might be NaN, or have a gradient
    of 0 times infinity, which PyG would never compute."""
    if (
        not leaf.is_safe
        and torch.is_grad_enabled()
        and (reached := edges.reached(leaf.by)) is not None
    ):
        stand_in = leaf.data.detach().index_select(0, edges.index(leaf.by)[:1])
        leaf.data = torch.where(reached.view(-1, *[1] * (leaf.data.dim() - 1)), leaf.data, stand_in)
        leaf.is_callers = False
    leaf.is_safe = True
    return leaf.data


def on_nodes(data: Tensor, by: int) -> Pointwise:
    note("rewrite")
    return Pointwise.of(Leaf(data, by, is_callers=False, is_safe=True))


def _terms(edges: Edges, value: Expression) -> list[tuple[Leaf, int]] | None:
    """As a sum of gathers, with their signs."""
    if (leaf := node_leaf(edges, value)) is not None:
        return [(leaf, 1)]
    if not isinstance(value, Pointwise) or value.formula[0] not in ("add", "sub"):
        return None
    leaves: list[Any] = [
        node_leaf(edges, replace(value, formula=part)) for part in value.formula.arguments
    ]
    if any(leaf is None or leaf.data.shape[1:] != value.tail for leaf in leaves):
        return None
    signs = 1, (1 if value.formula[0] == "add" else -1)
    return [*zip(leaves, signs, strict=True)] if value.tail[-1] >= _LEAST_DISTRIBUTED else None


def _sum(values: Iterable[Any]) -> Any:
    first, *rest = values
    return sum(rest, first)


def mapped(edges: Edges, value: Expression, weight: Tensor, bias: Tensor | None) -> Expression:
    """`linear(value)`, as the sum of its parts' maps if some of those are on the nodes."""
    parts = value.parts if isinstance(value, Joined) else (value,)
    tail, terms = (*value.tail[:-1], len(weight)), [_terms(edges, part) for part in parts]
    if not any(terms):
        return Mapped(tail, weight.dtype, value, weight, bias)

    blocks: dict[Leaf, list[Tensor]] = {}
    formulas = []
    for part, signed, block in zip(
        parts, terms, weight.split([p.tail[-1] for p in parts], 1), strict=True
    ):
        for leaf, sign in signed or ():
            blocks.setdefault(leaf, []).append(block if sign > 0 else -block)
        if signed:
            continue
        rows = stored(edges, part).to(weight.dtype)
        if block.shape[1] > _MOST_UNROLLED:
            formulas.append(input_of(Leaf(dense.linear(rows, block), EDGE, is_callers=False)))
            continue
        for column, factors in zip(rows.split(1, -1), block.T, strict=True):
            shared = Leaf(factors.view(*[1] * len(tail), -1), SHARED)
            formulas.append(input_of(Leaf(column, EDGE)) * input_of(shared))

    by_role: dict[int, list[Tensor]] = {}
    for leaf, own in blocks.items():
        rows = safe_rows(edges, leaf)
        rows = (snapshot(rows, weight) if leaf.is_callers else rows).to(weight.dtype)
        by_role.setdefault(leaf.by, []).append(dense.linear(rows, _sum(own), bias))
        bias = None
    formulas = [on_nodes(_sum(outs), by).formula for by, outs in by_role.items()] + formulas
    return Pointwise(tail, weight.dtype, _sum(formulas), 2 * len(formulas))
