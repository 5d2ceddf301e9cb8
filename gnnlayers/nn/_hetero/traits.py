"""What layers must have in common to run as one.

A schema may have a hundred layers, and each call has to look at them all. So each question is asked
of all layers at once, in a loop that runs no Python.
"""

from collections.abc import Callable, Hashable, Iterable
from operator import attrgetter, itemgetter
from typing import Any, NamedTuple

import torch
from torch_geometric.nn import Linear

from gnnlayers._backend import modes
from gnnlayers.nn._pyg import REDUCE_OF, are_plain

_kind_of = attrgetter("__class__", "layout", "dtype", "device")
_weight, _bias = itemgetter("weight"), itemgetter("bias")


class Traits(NamedTuple):
    reduce: str
    dtype: torch.dtype | None  # of the parameters, if there are any
    device: torch.device | None
    rest: Hashable


class _UnlikeError(Exception):
    pass


def _same(values: Iterable[Any]) -> Any:
    if len(found := {*values}) != 1:
        raise _UnlikeError
    return found.pop()


def _require(holds: bool) -> None:
    if not holds:
        raise _UnlikeError


def _traits(convs: list[Any], settings: Callable[[dict[str, Any]], Hashable]) -> Traits:
    _require(are_plain(convs) and not modes.are_hooked(convs))
    states = [conv.__dict__ for conv in convs]
    rest: list[Any] = [_same(map(settings, states))]
    columns: dict[Hashable, list[Any]] = {}  # each parameter or buffer, of all layers
    for place in ("_parameters", "_buffers"):
        tables = [*map(itemgetter(place), states)]
        columns |= {name: [*map(itemgetter(name), tables)] for name in _same(map(tuple, tables))}

    tables = [*map(itemgetter("_modules"), states)]
    children = {name: [*map(itemgetter(name), tables)] for name in _same(map(tuple, tables))}
    children.pop("nn", None)  # a user's own, which the formula looks at
    reducers = children.pop("aggr_module", [None])
    reduce = REDUCE_OF.get(_same(map(type, reducers)))
    _require(reduce is not None and not modes.are_hooked(reducers))
    for name, linears in children.items():
        if (kind := _same(map(type, linears))) is not type(None):
            _require(kind is Linear and not modes.are_hooked(linears))
            tables = [*map(attrgetter("_parameters"), linears)]
            _require(_same(map(frozenset, tables)) == {"weight", "bias"})
            columns[name], columns[name, "bias"] = [*map(_weight, tables)], [*map(_bias, tables)]
            rest.append(_same([weight.shape[0] for weight in columns[name]]))

    given = {name: c for name, c in columns.items() if _same(map(type, c)) is not type(None)}
    kinds = {_same(map(_kind_of, column)) for column in given.values()}
    _require(all(kind in modes.PLAIN and layout == torch.strided for kind, layout, *_ in kinds))
    dtype, device = _same([kind[2:] for kind in kinds]) if kinds else (None, None)
    return Traits(str(reduce), dtype, device, (*rest, *given))


def traits_of(convs: list[Any], settings: Callable[[dict[str, Any]], Hashable]) -> Traits | None:
    """Of layers of one class. None if they differ, or if a call runs more than its code."""
    try:
        return _traits(convs, settings)
    except _UnlikeError:
        return None
