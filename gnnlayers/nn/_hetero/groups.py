"""Sorts the calls of many layers into groups that can run as one, and runs them."""

from collections import defaultdict
from collections.abc import Hashable, Iterator, Sequence
from typing import Any, NamedTuple

import torch
from torch_geometric import EdgeIndex

from gnnlayers._backend import FLOATS, modes, unasked, why_unserved
from gnnlayers.graph import Graph
from gnnlayers.nn._hetero.layers import KINDS, Kind
from gnnlayers.nn._hetero.layout import Relation
from gnnlayers.nn._hetero.traits import Traits, traits_of
from gnnlayers.nn._hetero.union import Union
from gnnlayers.nn._pyg import stock_class

# Of a group's nodes and edges, by whether they are on a GPU. A larger one would save no time that
# matters there, and would leave a CPU's caches.
MOST_ROWS = {False: 1 << 18, True: 1 << 20}
# Of its layers. A group's Python takes as long as that of three or four.
FEWEST_JOINED = 4


class Call(NamedTuple):
    conv: Any
    args: Sequence[Any]
    kwargs: dict[str, Any]
    name: str  # of its edge_index, for a message
    key: Hashable  # the results of equal keys may be added up


class _Group(NamedTuple):
    kind: Kind
    reduce: str
    relations: list[Relation]


def _is_plain(value: Any, axes: int) -> bool:
    return type(value) in modes.PLAIN and value.layout is torch.strided and value.dim() == axes


def _bound(call: Call, kind: Kind) -> Sequence[Any] | None:
    """`x`, `edge_index` and the edges' values, if the call has no other argument."""
    names = ["x", "edge_index", *filter(None, [kind.edge_values])]
    if len(call.args) > len(names) or not call.kwargs.keys() <= {*names[len(call.args) :]}:
        return None
    return [*call.args, *map(call.kwargs.get, names[len(call.args) :]), None][:3]


def _relation(number: int, call: Call, kind: Kind) -> Relation | None:
    """If its arguments are the usual ones."""
    conv, args, kwargs, name, key = call
    bound: Any = (*args, None) if len(args) == 2 and not kwargs else _bound(call, kind)
    if bound is None:
        return None
    x, edge_index, values = bound
    source, target = x if type(x) is tuple and len(x) == 2 else (x, x)
    if not (_is_plain(source, 2) and _is_plain(target, 2)):
        return None
    if _is_plain(edge_index, 2) or type(edge_index) is EdgeIndex:
        edges = edge_index.shape[1]
    elif isinstance(edge_index, Graph):
        edges = edge_index.num_edges
    else:
        return None
    axes = 1 if kind.edge_values == "edge_weight" else 2
    if values is not None and not (_is_plain(values, axes) and values.shape[0] == edges):
        return None
    return Relation(
        conv, source, target, edge_index, values, edges, name, (key, id(target)), number
    )


def _alike_layers(kind: Kind, relations: list[Relation]) -> dict[Traits | None, list[Relation]]:
    if (traits := traits_of([each.conv for each in relations], kind.settings)) is not None:
        return {traits: relations}
    found = defaultdict(list)
    for each in relations:
        found[traits_of([each.conv], kind.settings)].append(each)
    return found


def _alike_inputs(
    kind: Kind, traits: Traits, relations: list[Relation]
) -> Iterator[list[Relation]]:
    keeps_width, found = kind.calls_nn or traits.reduce in ("min", "max"), defaultdict(list)
    for each in relations:
        x, values = each.source, each.edge_values
        edges = None if values is None else (values.dtype, values.device, values.shape[1:])
        ends = x.dtype, x.device, each.target.dtype, each.target.device
        found[ends, edges, keeps_width and x.shape[1]].append(each)
    return (alike for alike in found.values() if _suits_kernels(alike[0], traits))


def _suits_kernels(relation: Relation, traits: Traits) -> bool:
    """Anything else is a mistake, or a case for the layers' own fallback."""
    dtype, device = relation.source.dtype, relation.source.device
    own = torch.float32 if modes.any_autocast() and dtype != torch.float64 else dtype
    given = [t for t in (relation.target, relation.edge_values) if t is not None]
    if not all(t.dtype in (dtype, own) and t.device == device for t in given):
        return False
    is_served = dtype in FLOATS and why_unserved(device) is None and not modes.is_capturing(device)
    return is_served and (traits.dtype, traits.device) == (own, device)


def _chunks(relations: list[Relation]) -> Iterator[list[Relation]]:
    """Of at most so many rows, with a key's relations together if they fit."""
    most, by_key = MOST_ROWS[relations[0].source.is_cuda], defaultdict(list)
    sizes = [each.source.shape[0] + each.target.shape[0] + each.edges for each in relations]
    if sum(sizes) <= most:
        yield relations
        return
    for each, size in zip(relations, sizes, strict=True):
        by_key[each.key].append((each, size))
    chunk, room = list[Relation](), most
    for sized in by_key.values():
        left = sum(size for _, size in sized)
        for place, (each, size) in enumerate(sized):
            if chunk and (left if place == 0 else size) > room:
                yield chunk
                chunk, room = [], most
            chunk.append(each)
            room -= size
    yield chunk


def _share_a_state(relations: list[Relation]) -> bool:
    """A batch norm that serves several relations has to see them in PyG's order."""
    buffers = [id(buffer) for each in relations for buffer in each.conv.nn.buffers()]
    return len({*buffers}) < len(buffers)


def _groups(calls: Sequence[Call]) -> Iterator[_Group]:
    kinds = {own: KINDS.get(stock_class(own)) for own in {type(call.conv) for call in calls}}
    by_kind = defaultdict(list)
    for number, call in enumerate(calls):
        if (kind := kinds[type(call.conv)]) is not None:
            relation = _relation(number, call, kind)
            if relation is not None and (kind.takes is None or kind.takes(relation)):
                by_kind[kind].append(relation)
    for kind, relations in by_kind.items():
        if len(relations) < FEWEST_JOINED or (kind.calls_nn and _share_a_state(relations)):
            continue
        for traits, layers in _alike_layers(kind, relations).items():
            if traits is None:
                continue
            for alike in _alike_inputs(kind, traits, layers):
                chunks = [chunk for chunk in _chunks(alike) if len(chunk) >= FEWEST_JOINED]
                yield from (_Group(kind, traits.reduce, chunk) for chunk in chunks)


def convolve(calls: Sequence[Call]) -> dict[Hashable, list[Any]]:
    """For each key in its first call's order, tensors whose sum is that of its calls' results."""
    results: dict[Hashable, list[Any]] = {call.key: [] for call in calls}
    groups = [*_groups(calls)] if modes.is_eager() else []
    joined = {relation.number for group in groups for relation in group.relations}
    for number, call in enumerate(calls):
        if number not in joined:
            results[call.key].append(call.conv(*call.args, **call.kwargs))
    for kind, reduce, relations in groups:
        with unasked():
            union = Union(relations)
            for (key, _), out in union.by_keys(kind.formula(union, reduce)).items():
                results[key].append(out)
    return results
