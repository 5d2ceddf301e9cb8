"""The Python state that a record has built in, and a quick test that it has not changed.

It is found by following names: from the step to its closure and its globals, from a module to its
attributes and methods, and from any other object to the attributes that the user's code mentions.
"""

import argparse
import dis
import functools
import itertools
import operator
import random
import sys
from collections import deque
from collections.abc import Iterator, Mapping
from types import (
    CellType,
    CodeType,
    FunctionType,
    MemberDescriptorType,
    MethodType,
    SimpleNamespace,
)
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch_geometric.data.data import BaseData

from gnnlayers._capture.arguments import SCALARS
from gnnlayers._capture.dispatch import memory_of
from gnnlayers._capture.hosts import parameters_of
from gnnlayers._capture.refusal import is_users

# Of a longer list or dict, as a data set is, only the length is watched.
_MOST_ITEMS = 256
_ABSENT = object()
_NAMESPACES = argparse.Namespace, SimpleNamespace
_LOOKUPS = {"getattr", "vars", "__dict__", "asdict"}
_GETTERS = {"get_last_lr": "_last_lr"}  # torch's, whose code is not followed
_STATEFUL = Iterator, random.Random, np.random.Generator, np.random.RandomState
_HOSTS = torch.optim.Optimizer, torch.optim.lr_scheduler.LRScheduler, torch.amp.GradScaler

_contents = operator.attrgetter("cell_contents")
_requires_grad = operator.attrgetter("requires_grad")
_hooks = operator.attrgetter("_backward_hooks", "_post_accumulate_grad_hooks")


@functools.lru_cache(4096)
def _names(code: CodeType) -> tuple[set[str], set[str]]:
    """The globals that it uses, and all names that it mentions."""
    own = {step.argval for step in dis.get_instructions(code) if step.opname.endswith("_GLOBAL")}
    mentioned = {*code.co_names, *[value for value in code.co_consts if isinstance(value, str)]}
    for inner in code.co_consts:
        if isinstance(inner, CodeType):
            own, mentioned = own | _names(inner)[0], mentioned | _names(inner)[1]
    return own, mentioned


def _is_same(then: Any, now: Any) -> bool:
    if then is now or type(then) is not type(now):
        return then is now
    if type(now) in (list, tuple):
        return len(then) == len(now) and all(map(_is_same, then, now))
    return type(now) in SCALARS and then == now


class _Slots:
    """An object without a dict, as one."""

    def __init__(self, owner: Any) -> None:
        self.get = functools.partial(_attribute, owner)


def _attribute(owner: Any, name: str, default: Any = None) -> Any:
    return getattr(owner, name, default)


def _is_users_class(kind: type) -> bool:
    module = sys.modules.get(kind.__module__)
    return kind.__module__ == "__main__" or is_users(getattr(module, "__file__", None) or "<frozen")


class Watch:
    def __init__(self, step: Any, roots: dict[str, Any]) -> None:
        self.names = {"forward", "__call__", "message", "aggregate", "update", "edge_update"}
        self.names |= {"__getitem__", "__getattr__"}
        self.modules: list[torch.nn.Module] = []
        self.tensors: list[Tensor] = []
        self.hosts: list[Any] = []  # the optimizers, schedulers and gradient scalers
        self.stateful: list[str] = []  # the names of iterators and of Python's generators
        self._labels: dict[int, str] = {}
        self._objects: list[Any] = []  # all that were visited, which keeps their ids theirs
        self._open: list[tuple[Any, set[str]]] = []  # whose attributes are followed by name
        self._empty: list[Any] = []
        self._sized: list[Any] = []
        self._dicts: list[dict[Any, Any]] = []
        self._lists: list[Any] = []
        self._cells: list[CellType] = []
        self._owners: list[Any] = []  # with `_keys`, single items of dicts
        self._keys: list[str] = []
        self._items: set[tuple[int, str]] = set()

        for label, root in roots.items():
            self._visit(root, label)
        self._visit(step, "the step", is_step=True)
        while self._follow_names():
            pass
        self._values, self._numbers = self._read_values(), self._read_numbers()

    def _visit(self, value: Any, label: str, is_step: bool = False) -> None:
        if type(value) in SCALARS or id(value) in self._labels:
            return
        self._labels[id(value)] = label
        self._objects.append(value)
        if isinstance(value, Tensor):
            self.tensors += [value] * (memory_of(value) is not None)
        elif isinstance(value, dict | list | set | tuple | deque):
            self._visit_items(value, label)
        elif isinstance(value, FunctionType):
            self._visit_function(value, is_step)
            self._open += [(value, set())] * is_users(value.__code__.co_filename)
        elif isinstance(value, MethodType):
            self._visit(value.__func__, label, is_step)
            self._visit(value.__self__, "self")
        elif isinstance(value, functools.partial):
            self._visit(value.func, label, is_step)
            self._visit((value.args, value.keywords), label)
        elif isinstance(value, _STATEFUL):
            self.stateful.append(label)
        elif isinstance(value, BaseData):
            for store in value.stores:
                self._visit(store._mapping, label)
        elif hasattr(value, "__dict__") or hasattr(type(value), "__slots__"):
            self.hosts += [value] * isinstance(value, _HOSTS)
            self._open.append((value, set()))
            for parameter in parameters_of([value]):
                self._visit(parameter, f"a parameter of {label}")
            if isinstance(value, torch.nn.Module):
                self.modules.append(value)
                self._labels[id(vars(value))] = label
                self._visit_items(vars(value), label, whole=True)

    def _visit_items(self, items: Any, label: str, whole: bool = False) -> None:
        if not isinstance(items, tuple):
            (self._sized if items else self._empty).append(items)
        if not items or (len(items) > _MOST_ITEMS and not whole):
            return
        if not isinstance(items, dict):
            self._lists += [items] * (not isinstance(items, tuple))
            items = dict(enumerate(items))
        else:
            self._dicts.append(items)
        for key, item in items.items():
            is_torchs = whole and key in ("_modules", "_parameters", "_buffers")
            if is_torchs and type(item) is dict:
                self._labels[id(item)] = label
                self._visit_items(item, label, whole=True)
            else:
                self._visit(item, f"{label}.{key}")

    def _visit_function(self, function: FunctionType, is_step: bool) -> None:
        code = function.__code__
        is_read = is_step or is_users(code.co_filename)
        for name, cell in zip(code.co_freevars, function.__closure__ or (), strict=True):
            try:
                value = cell.cell_contents
            except ValueError:  # not assigned yet
                continue
            if is_read:
                self._labels[id(cell)] = name
                self._cells.append(cell)
            if is_read or isinstance(value, FunctionType | MethodType):  # as a decorator wraps
                self._visit(value, name)
        if is_read:
            used, mentioned = _names(code)
            self.names |= mentioned | {_GETTERS[name] for name in mentioned & _GETTERS.keys()}
            self._visit((function.__defaults__, function.__kwdefaults__), function.__name__)
            for name in used:
                self._watch_item(function.__globals__, name, name)

    def _watch_item(self, owner: Any, key: str, label: str) -> None:
        self._items.add((id(owner), key))
        self._owners.append(owner)
        self._keys.append(key)
        self._visit(owner.get(key), label)

    def _follow_names(self) -> bool:
        """Whether there was a name left to follow."""
        found = False
        for value, done in self._open[:]:
            new, label = self.names - done, self._labels[id(value)]
            done |= new
            found = found or bool(new)
            is_class = isinstance(value, type)
            for kind in value.__mro__ if is_class else type(value).__mro__:
                for name in new & vars(kind).keys():
                    self._visit_member(value, kind, name)
            if not (is_class or isinstance(value, torch.nn.Module) or _is_library(value)):
                self._follow_attributes(value, new, label)
        return found

    def _follow_attributes(self, value: Any, new: set[str], label: str) -> None:
        state, is_host = getattr(value, "__dict__", None), isinstance(value, _HOSTS)
        if state is None:
            return
        if is_host:
            new = new - {"step"}  # which a trace replaces
        elif id(state) not in self._labels:
            self._labels[id(state)] = label
            self._sized.append(state)  # for an attribute that is yet to come
        # Where names are computed, any may be read.
        is_looked_up = isinstance(value, Mapping) or hasattr(type(value), "__getattr__")
        is_own = isinstance(value, _NAMESPACES) or _is_users_class(type(value))
        if not is_host and (is_looked_up or (is_own and not _LOOKUPS.isdisjoint(self.names))):
            new = state.keys()
        for name in new & state.keys():
            if (id(state), name) not in self._items:
                self._watch_item(state, name, f"{label}.{name}")

    def _visit_member(self, value: Any, kind: type, name: str) -> None:
        member, label = vars(kind)[name], f"{kind.__name__}.{name}"
        if isinstance(member, MemberDescriptorType) and not isinstance(value, type):
            self._watch_item(_Slots(value), name, label)
        elif not (callable(member) or hasattr(member, "__get__") or name.startswith("__")):
            self._watch_item(vars(kind), name, label)
        member = getattr(member, "fget", None) or getattr(member, "__func__", member)
        if isinstance(member, FunctionType):
            self._visit(member, name)

    def _read_values(self) -> list[Any]:
        values = [*itertools.chain(*map(dict.values, self._dicts), *self._lists)]
        values += map(_contents, self._cells)
        return values + [owner.get(key, _ABSENT) for owner, key in zip(self._owners, self._keys)]  # noqa: B905

    def _read_numbers(self) -> list[Any]:
        tensors = self.tensors
        numbers: list[Any] = [*map(len, self._sized), *map(Tensor.data_ptr, tensors)]
        numbers += map(_requires_grad, tensors)
        numbers += [
            [*map(len, filter(None, hooks))] for hooks in map(_hooks, tensors) if any(hooks)
        ]
        return numbers

    def holds(self) -> bool:
        if any(self._empty) or self._read_numbers() != self._numbers:
            return False
        now = self._read_values()
        return all(map(operator.is_, self._values, now)) or all(map(_is_same, self._values, now))

    def _value_labels(self) -> Iterator[str]:
        for items in self._dicts:
            yield from (f"{self._labels[id(items)]}.{key}" for key in items)
        for items in self._lists:
            yield from [self._labels[id(items)]] * len(items)
        yield from (self._labels[id(cell)] for cell in self._cells)
        yield from self._keys

    def change(self) -> str | None:
        """The name of something that has changed."""
        for items in filter(None, self._empty):
            return self._labels[id(items)]
        owners = [*self._sized, *self.tensors, *self.tensors]
        for owner, then, now in zip(owners, self._numbers, self._read_numbers(), strict=False):
            if then != now:
                return self._labels[id(owner)]
        for label, then, now in zip(self._value_labels(), self._values, self._read_values()):  # noqa: B905
            if not _is_same(then, now):
                return label
        return None if self.holds() else "a tensor's hooks"


def _is_library(value: Any) -> bool:
    """A Python module that is not the user's."""
    return isinstance(value, type(torch)) and not is_users(vars(value).get("__file__") or "<frozen")
