"""A call's arguments, taken apart: their tensors, their sizes, and what a record builds in."""

import copy
import operator
import weakref
from collections.abc import Callable, Iterator
from typing import Any, NoReturn

import torch
from torch import Tensor
from torch_geometric.data import Batch
from torch_geometric.data.data import BaseData

from gnnlayers._capture.refusal import Refusal
from gnnlayers.graph import groups_of

SCALARS = frozenset([type(None), bool, int, float, complex, str, bytes])

# With fewer rows, torch's ops change their meaning: one row broadcasts, and a batch norm raises.
LEAST_ROWS = 2
_FEW_TENSORS = 3


class Unread:
    """Stands for a graph's attribute that is no tensor, as a list of names. It changes with the
    batch, so no record may depend on it."""

    def __init__(self, name: str) -> None:
        self._name = name

    def _refuse(self, *args: Any) -> NoReturn:
        raise Refusal(f"reads {self._name}, which is no tensor")

    __bool__ = __eq__ = __hash__ = __len__ = __iter__ = __getitem__ = __repr__ = _refuse


def _holds_tensors(value: Any) -> bool:
    if isinstance(value, list | tuple | dict):
        first = next(iter(value.values() if isinstance(value, dict) else value), None)
        return _holds_tensors(first)
    return isinstance(value, Tensor | BaseData)


class Arguments:
    def __init__(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        self.args, self.kwargs = args, kwargs
        self.tensors: list[Tensor] = []
        self.names: list[Any] = []  # of each tensor that is an attribute; else None
        self.batched: list[bool] = []  # whether it is a `Batch`'s
        self.sizes: list[int] = []  # each tensor's shape and each stated `num_nodes`, in turn
        self.objects: list[Any] = []  # those that are known by their identity
        self.containers: list[Any] = []  # the lists and dicts, a graph's own included
        self._key: list[Any] = []
        self._counts: list[Any] = []
        for value in (args, kwargs) if kwargs else args:
            self._add(value, None, False)
        self.structure = len(args), *self._key
        self.counts = tuple(self._counts)  # of graphs

    def _add(self, value: Any, name: Any, batched: bool) -> None:
        key, kind = self._key, type(value)
        if isinstance(value, Tensor):
            shape = value.shape
            self._counts.append(groups_of(value) if len(shape) == 1 else None)
            key += kind, value.dtype, value.device, value.requires_grad, len(shape)
            self.tensors.append(value)
            self.names.append(name)
            self.batched.append(batched)
            self.sizes += shape
        elif kind in SCALARS:
            key += kind, value
        elif isinstance(value, BaseData):
            self._add_graph(value)
        elif isinstance(value, list | tuple | dict):
            key += kind, tuple(value) if isinstance(value, dict) else len(value)
            self.containers += [] if isinstance(value, tuple) else [value]
            for item in value.values() if isinstance(value, dict) else value:
                self._add(item, None, batched)
        else:
            key.append(id(value))
            self.objects.append(value)

    def _add_graph(self, graph: Any) -> None:
        batched = isinstance(graph, Batch)
        self._key.append(type(graph))
        self._counts.append(batched and graph.num_graphs)
        for store in graph.stores:
            self._key += store._key, *store._mapping
            self.containers.append(store._mapping)
            for name, value in store._mapping.items():
                if name == "num_nodes" and type(value) is int:
                    self.sizes.append(value)
                elif isinstance(value, Tensor) or type(value) in SCALARS or _holds_tensors(value):
                    self._add(value, name, batched)

    def replaced(
        self, replace: Callable[[int, list[int]], Tensor], sizes: list[int]
    ) -> tuple[Any, Any]:
        """The args and kwargs, with `replace(number, shape)` for each tensor, at these sizes."""
        numbers = iter(range(len(self.tensors)))
        return _replaced((self.args, self.kwargs), lambda s: replace(next(numbers), s), iter(sizes))


class Edits:
    """What a step assigns to its arguments, as by `batch.x = ...`."""

    def __init__(self, arguments: Arguments) -> None:
        self._containers = arguments.containers
        self._before = [*map(copy.copy, self._containers)]

    def found(self) -> dict[tuple[int, Any], Any]:
        """The new values, by the container's number and the key."""
        found: dict[tuple[int, Any], Any] = {}
        for number, (then, now) in enumerate(zip(self._before, self._containers, strict=True)):
            if isinstance(now, list):
                if len(then) != len(now) or any(map(operator.is_not, then, now)):
                    raise Refusal("edits a list among its arguments")
            elif then.keys() - now.keys():
                raise Refusal("deletes an item of its arguments")
            else:
                found |= {(number, k): new for k, new in now.items() if then.get(k) is not new}
        return found


def _replaced(value: Any, replace: Callable[[list[int]], Tensor], sizes: Iterator[int]) -> Any:
    if isinstance(value, Tensor):
        return replace([next(sizes) for _ in value.shape])
    if isinstance(value, BaseData):
        value = copy.copy(value)
        for store in value.stores:
            # These say where the graphs of this one batch begin.
            for name in ("_slice_dict", "_inc_dict"):
                if name in vars(store):
                    vars(store)[name] = Unread("a single graph of the batch")
            for name, item in store._mapping.items():
                if name == "num_nodes" and type(item) is int:
                    store._mapping[name] = next(sizes)
                elif _holds_tensors(item):
                    store._mapping[name] = _replaced(item, replace, sizes)
                elif type(item) not in SCALARS:
                    store._mapping[name] = Unread(f"the attribute {name}")
    elif isinstance(value, dict):
        value = copy.copy(value)
        value.update({name: _replaced(item, replace, sizes) for name, item in value.items()})
    elif isinstance(value, list | tuple):
        items = [_replaced(item, replace, sizes) for item in value]
        value = getattr(value, "_make", type(value))(items)
    return value


class History:
    """What has varied among the calls with one key. Sizes that have varied, and have always been
    equal, are one axis: the nodes, say."""

    def __init__(self, arguments: Arguments) -> None:
        sizes = arguments.sizes
        self.most, self._classes, self._varies = list(sizes), list(sizes), [False] * len(sizes)
        self._tensors = [[weakref.ref(tensor)] for tensor in arguments.tensors]
        self.stays: list[bool] = []  # whether each tensor is one of a few that keep coming
        self._is_settled = False

    def note(self, arguments: Arguments) -> None:
        sizes, classes = arguments.sizes, dict[tuple[int, int], int]()
        self._varies = [*map(operator.or_, self._varies, map(operator.ne, self.most, sizes))]
        self.most = [*map(max, self.most, sizes)]
        pairs = zip(self._classes, sizes, strict=True)
        self._classes = [classes.setdefault(pair, len(classes)) for pair in pairs]
        self.stays, self._is_settled = [], True
        for seen, tensor, batched in zip(
            self._tensors, arguments.tensors, arguments.batched, strict=True
        ):
            are_few = len(seen) <= _FEW_TENSORS and not batched
            self.stays.append(are_few and any(other() is tensor for other in seen))
            if are_few and not self.stays[-1]:
                seen.append(weakref.ref(tensor))
                # It may be one of a full batch's masks, by which only a constant can select.
                self._is_settled &= tensor.dtype != torch.bool

    def learn_axes(self, other: "History", arguments: Arguments) -> None:
        """From batches of another number of graphs, so that an epoch's last is recorded at once."""
        self._classes, self._varies = other._classes, other._varies
        self.note(arguments)

    def can_record(self, arguments: Arguments) -> bool:
        sizes = zip(self.axes(), arguments.sizes, strict=True)
        return self._is_settled and all(axis is None or size >= LEAST_ROWS for axis, size in sizes)

    def axes(self) -> list[int | None]:
        """For each size, the number of its axis; None if it has not varied."""
        numbers: dict[int, int] = {}
        return [
            numbers.setdefault(kind, len(numbers)) if varies else None
            for varies, kind in zip(self._varies, self._classes, strict=True)
        ]
