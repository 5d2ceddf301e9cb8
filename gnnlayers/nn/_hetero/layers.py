"""Each kind of layer's formula, over a `Union` of relations whose layers have the same settings.

It gives a row for each output.
"""

import operator
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn import functional
from torch_geometric import nn as pyg

from gnnlayers._backend import accumulator, autocast, cast, modes
from gnnlayers._primitives import (
    MANY_ROWS,
    Message,
    Operand,
    Operands,
    Rows,
    aggregate,
    attention,
    check_rate,
    gather,
    relational_sum,
    sddmm,
    spmm,
)
from gnnlayers.graph import CSR, EDGE, SOURCE, TARGET
from gnnlayers.nn._children import is_unhooked
from gnnlayers.nn._hetero.layout import End, Relation
from gnnlayers.nn._hetero.union import Maps, Union
from gnnlayers.nn.conv._attention_conv import FILLS, LoopedAttentionConv
from gnnlayers.nn.conv.gcn_conv import inverse_root_degree, with_loop_weights

# Modules without a state, whose `repr` shows all their settings.
_ACTIVATIONS = {
    getattr(torch.nn, name)
    for name in ["Identity", "ReLU", "LeakyReLU", "ELU", "GELU", "SiLU", "Sigmoid", "Tanh"]
}


def _mapped_neighbors(union: Union, reduce: str, name: str) -> tuple[Tensor, Tensor | None]:
    """Each target slot's reduction under a linear child, and a bias that is still to be added."""
    sources, weight = union.sources, union.edge_values()
    if not sources.nodes.has_one_width:  # so the reduction is linear
        rows = union.projected(name, sources, biased=False)
        return aggregate(union.adj, rows, reduce, weight), union.bias_of(name)
    rows = aggregate(union.from_nodes, sources.nodes.x, reduce, weight)
    return union.on_slots(name, rows, union.targets), None


def _with_root(union: Union, reduce: str, name: str, root: str | None) -> Tensor:
    sources, targets = union.sources.nodes, union.targets.nodes
    if root is None or not (sources.has_one_width and targets.has_one_width):
        return union.summed(*_mapped_neighbors(union, reduce, name), root)
    if union.spares_launches:
        rows = aggregate(union.from_nodes, sources.x, reduce, union.edge_values())
        own_rows = Rows.of(union.slots(union.targets.runs).csr)
        return union.onto_outputs(name, rows).add_(union.onto_outputs(root, targets.x, own_rows))
    # This is R-GCN, which multiplies only where a target has an edge of the relation.
    (weight, bias), own = union.maps(name, sources.x), union.maps(root, targets.x)
    adj = union.edges(union.sources.runs, union.outputs)
    adj = adj.view((*adj.roles, "relation"), adj.mask)
    out = relational_sum(adj, sources.x, weight, reduce, union.edge_values())
    bias = own.bias if bias is None else bias if own.bias is None else bias + own.bias
    return out.add_(union.roots(Maps(own.weight, bias)))


def _sage(union: Union, reduce: str) -> Tensor:
    conv = union.first
    root, projects = "lin_r" if conv.root_weight else None, conv.project and union.has("lin")
    if not (projects or conv.normalize):
        return _with_root(union, reduce, "lin_l", root)
    if projects:
        rows = aggregate(union.adj, union.projected("lin", union.sources).relu(), reduce, None)
        out = union.whole(union.on_slots("lin_l", rows, union.targets), None, root)
    else:
        out = union.whole(*_mapped_neighbors(union, reduce, "lin_l"), root)
    return union.summed(functional.normalize(out) if conv.normalize else out)


def _graph_conv(union: Union, reduce: str) -> Tensor:
    return _with_root(union, reduce, "lin_rel", "lin_root")


def _gcn(union: Union, reduce: str) -> Tensor:
    conv, adj, weight = union.first, union.adj, union.edge_values()
    rows, dtype = union.projected("lin", union.sources), union.sources.features[0].dtype
    if conv.normalize:
        weight = None if weight is None else weight.to(accumulator(rows.dtype))
        if conv.add_self_loops and weight is not None:
            weight = with_loop_weights(adj, weight, 2.0 if conv.improved else 1.0, adds=False)
        adj = adj.with_loops() if conv.add_self_loops else adj
        scale = inverse_root_degree(adj, weight, rows)[:, None]
        ends = Message("mul", Operand(scale, SOURCE), Operand(scale, TARGET))
        weight = sddmm(adj, ends).squeeze(1) * (1 if weight is None else weight)
    out, bias = aggregate(adj, rows, reduce, weight), union.parameter("bias")
    return union.summed(out if weight is None and bias is None else cast(out, dtype), bias)


def _applied(union: Union, modules: list[Any], rows: Tensor) -> Tensor:
    """Each relation's module on its target slots: as one where they are alike, and else in turn."""
    first, kind = modules[0], type(modules[0])
    if all(type(module) is kind for module in modules):
        if kind is torch.nn.Sequential and len({*map(len, modules)}) == 1:
            for step in zip(*modules, strict=True):
                rows = _applied(union, [*step], rows)
            return rows
        if kind in _ACTIVATIONS and len({*map(repr, modules)}) == 1:
            return first(rows)
        if kind in (torch.nn.Linear, pyg.Linear) and _are_alike(modules, rows):
            return union.on_slots(
                union.maps_of([m._parameters for m in modules], rows), rows, union.targets
            )
    # Each may edit its part in place.
    parts = zip(
        modules, rows.clone().unsafe_split_with_sizes(union.targets.runs.counts), strict=True
    )
    return union.usage.join([module(part) for module, part in parts])


def _are_alike(linears: list[Any], x: Tensor) -> bool:
    if not all(is_unhooked(linear, type(linear)) for linear in linears):
        return False
    forms = {(m.weight.shape, m.bias is None, m.weight.dtype, m.weight.device) for m in linears}
    weight = autocast(linears[0].weight)
    return len(forms) == 1 and (weight.dtype, weight.device) == (autocast(x).dtype, x.device)


def _gin(union: Union, reduce: str) -> Tensor:
    x, edges, slots = union.sources.nodes.x, union.edge_values(), union.slots(union.targets.runs)
    message = Message("copy", Operand(x, SOURCE))
    if edges is not None:
        edges = union.on_edges("lin", edges) if union.has("lin") else edges
        message = Message("add_relu", message.lhs, Operand(cast(edges, x.dtype), EDGE))
    scale = Operand.weighting(1 + union.parameter("eps")[:, 0], x, SOURCE)
    own = sddmm(slots.csr, Message("copy", Operand(x, TARGET), weight=scale))
    rows = spmm(union.from_nodes, message, reduce) + own
    return union.summed(_applied(union, [conv.nn for conv in union.convs], rows))


def _attended(
    union: Union, adj: CSR, score: str, operands: Operands, factor: float, reduce: str
) -> Tensor:
    conv = union.first
    check_rate(conv.dropout)
    dropout = conv.dropout if conv.training else 0.0
    out = attention(adj, score, operands, factor, conv.heads, dropout, reduce=reduce).out
    return out if conv.concat else out.unflatten(1, (conv.heads, -1)).mean(1)


def _folded(union: Union, name: str, x: Tensor, att: Tensor) -> Maps:
    """The child's maps of x and then each head's dot product with `att`, as one map."""
    weight = union.maps(name, x).weight.unflatten(2, att.shape[2:])
    return Maps((weight * att).sum(-1))


def _scores(union: Union, name: str, end: End, att: Tensor, rows: Tensor | None = None) -> Tensor:
    """[slots, heads]. `rows` are the slots' projections, if those are needed anyway."""
    if end.nodes.has_one_width and (rows is None or not union.spares_launches):
        return union.on_nodes(_folded(union, name, end.nodes.x, att), end)
    rows = union.projected(name, end) if rows is None else rows
    return union.on_slots(Maps(att.permute(0, 2, 3, 1)), rows, end)


def _looped(union: Union) -> tuple[CSR, Any]:
    edges = union.edge_values() if union.has("lin_edge") else None
    return LoopedAttentionConv._looped(union.first, union.adj, edges)


def _gat_outputs(union: Union, out: Tensor, dtype: torch.dtype) -> Tensor:
    return union.summed(
        cast(out, dtype), union.parameter("bias"), "res" if union.has("res") else None
    )


def _gat(union: Union, reduce: str) -> Tensor:
    of_source, of_target = ("lin", "lin") if union.has("lin") else ("lin_src", "lin_dst")
    (adj, edges), value = _looped(union), union.projected(of_source, union.sources)
    att = union.parameter("att_src")
    scores = [
        _scores(union, of_source, union.sources, att, value),
        _scores(union, of_target, union.targets, union.parameter("att_dst")),
    ]
    if edges is not None:
        maps = _folded(union, "lin_edge", edges, union.parameter("att_edge"))
        scores.append(union.on_edges(maps, edges))
    operands = Operands(value, *[cast(each, accumulator(value.dtype)) for each in scores])
    out = _attended(union, adj, "additive", operands, union.first.negative_slope, reduce)
    return _gat_outputs(union, out, att.dtype)


def _gatv2(union: Union, reduce: str) -> Tensor:
    """The kernel for its scores takes one `att`, so here they are computed first."""
    conv, (adj, edges), att = union.first, _looped(union), union.parameter("att")
    value, own = union.projected("lin_l", union.sources), union.projected("lin_r", union.targets)
    sums = sddmm(adj, Message("add", Operand(value, SOURCE), Operand(own, TARGET)))
    sums = sums if edges is None else sums + union.on_edges("lin_edge", edges)
    rows = functional.leaky_relu(sums, conv.negative_slope).unflatten(1, att.shape[2:])
    atts = gather(union.slots(union.targets.runs).csr, cast(att[:, 0], rows.dtype), SOURCE)
    scores = sddmm(adj, Message("copy", Operand(rows, EDGE)), Operand(atts, TARGET))
    operands = Operands(value, scores.new_zeros(len(value), conv.heads), edge=scores)
    return _gat_outputs(union, _attended(union, adj, "additive", operands, 1.0, reduce), att.dtype)


def _transformer(union: Union, reduce: str) -> Tensor:
    conv, edges = union.first, union.edge_values()
    value, key = (union.projected(name, union.sources) for name in ("lin_value", "lin_key"))
    edges = None if edges is None else union.on_edges("lin_edge", edges)
    operands = Operands(value, key, union.projected("lin_query", union.targets), edges)
    out = _attended(union, union.adj, "dot", operands, conv.out_channels**-0.5, reduce)
    if out.is_cuda and torch.is_autocast_enabled("cuda"):
        out = out.to(accumulator(out.dtype))  # as PyG's, whose sums autocast widens there
    if not (conv.root_weight and union.has("lin_beta")):
        return union.summed(out, None, "lin_skip" if conv.root_weight else None)
    skip = union.projected("lin_skip", union.targets)
    gate = union.on_slots(
        "lin_beta", torch.cat([out, skip, out - skip], 1), union.targets
    ).sigmoid()
    return union.summed(gate * skip + (1 - gate) * out)


def _takes_gcn(relation: Relation) -> bool:
    conv = relation.conv
    is_cached = conv.cached or conv._cached_edge_index is not None
    return relation.source is relation.target and not is_cached


def _takes_gin(relation: Relation) -> bool:
    """A lazy module has a hook too, and has to draw its values in PyG's order."""
    is_square = relation.source.shape[1] == relation.target.shape[1]
    return is_square and not any(map(modes.is_hooked, relation.conv.nn.modules()))


def _takes_gine(relation: Relation) -> bool:
    if (values := relation.edge_values) is None:
        return False
    width = values.shape[1] if (lin := relation.conv.lin) is None else lin.out_channels
    return width == relation.source.shape[1] and _takes_gin(relation)


def _takes_gat(relation: Relation) -> bool:
    """Loops join the slots of equal numbers."""
    conv, x = relation.conv, relation.source
    if x is relation.target and x.is_cpu and x.shape[0] >= MANY_ROWS:
        return False  # alone, its kernel finds the scores too, which outweighs the calls saved
    is_square = x.shape[0] == relation.target.shape[0]
    fills = not isinstance(conv.fill_value, str) or conv.fill_value in FILLS
    return not conv.add_self_loops or (is_square and fills)


def _takes_gatv2(relation: Relation) -> bool:
    is_mapped = relation.edge_values is None or relation.conv.lin_edge is not None
    return is_mapped and _takes_gat(relation)


def _takes_transformer(relation: Relation) -> bool:
    return (relation.edge_values is None) == (relation.conv.lin_edge is None)


def _settings(names: str = "") -> Callable[[dict[str, Any]], Any]:
    return operator.itemgetter("training", *names.split())


class Kind(NamedTuple):
    formula: Callable[[Union, str], Tensor]
    # Of a layer's `vars`, those that the formula reads.
    settings: Callable[[dict[str, Any]], Any] = _settings()
    edge_values: str | None = None  # the argument after `edge_index`, if the formula takes it
    takes: Callable[[Relation], bool] | None = None  # if the formula does not cover all calls
    calls_nn: bool = False  # a module of the user's, on features as wide as they came


_HEADS = "heads out_channels concat dropout"
_GAT = _settings(f"{_HEADS} negative_slope add_self_loops fill_value")
KINDS: dict[type, Kind] = {
    pyg.SAGEConv: Kind(_sage, _settings("root_weight project normalize")),
    pyg.GraphConv: Kind(_graph_conv, edge_values="edge_weight"),
    pyg.GCNConv: Kind(
        _gcn, _settings("normalize add_self_loops improved"), "edge_weight", _takes_gcn
    ),
    pyg.GINConv: Kind(_gin, takes=_takes_gin, calls_nn=True),
    pyg.GINEConv: Kind(_gin, edge_values="edge_attr", takes=_takes_gine, calls_nn=True),
    pyg.GATConv: Kind(_gat, _GAT, "edge_attr", _takes_gat),
    pyg.GATv2Conv: Kind(_gatv2, _GAT, "edge_attr", _takes_gatv2),
    pyg.TransformerConv: Kind(
        _transformer, _settings(f"{_HEADS} root_weight"), "edge_attr", _takes_transformer
    ),
}
