"""Gives any `MessagePassing` layer a `propagate` that runs under the compiler's trace.

PyG's own `propagate` still does the work, so the layer's arguments, flow and steps mean what they
did. Only its gathers and scatters, and what lies between them, become something else.
"""

import contextlib
import functools
import inspect
import math
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch_geometric.nn import MessagePassing
from torch_geometric.utils import scatter

from gnnlayers._backend import INTEGERS, modes, unasked
from gnnlayers._compiler import (
    WATCHING,
    Lazy,
    TallOps,
    Trace,
    aggregate,
    is_tall,
    note_untraced,
    why_untraceable,
)
from gnnlayers.nn._pyg import DRIVERS, HOOKS, REDUCE_OF, fuse_conversion

# Edges times channels, by whether they are on a GPU. On fewer, the trace's Python costs more than
# the kernels save. A replay runs none of it.
LEAST_ELEMENTS = {False: 1 << 21, True: 1 << 26}
# On a GPU, torch gathers a row of whole 16-byte words with a block of its own, however narrow it
# is. That takes as long as so many more channels.
_BLOCK_COST = 48
# The share of `LEAST_ELEMENTS` from which on an input's linear maps are taken over.
_DENSE_SHARE = 1 / 4


def _is_small(edge_index: Tensor, values: Iterable[Any]) -> bool:
    """By what PyG spends on an edge with the widest of these rows, in channels of float32."""
    with modes.without_torch_function():  # `TallOps` would be asked for each attribute
        shape, on_gpu, most = edge_index.shape, edge_index.is_cuda, 1 / 4
        for value in values:
            for rows in value if issubclass(type(value), (tuple, list)) else (value,):
                if isinstance(rows, Tensor) and rows.is_floating_point():
                    size = (width := math.prod(rows.shape[1:])) * rows.itemsize
                    if on_gpu:
                        cost: float = width + _BLOCK_COST * (size % 16 == 0)
                    else:  # on the narrowest rows, sorting the edges takes most of the gain
                        cost = size / (4 if width > 3 else 16)
                    most = cost if cost > most else most
    return bool(shape) and shape[-1] * most < LEAST_ELEMENTS[on_gpu]


@functools.cache
def _watches_gradients(stock: Any) -> bool:
    for kind in stock.__mro__[: stock.__mro__.index(MessagePassing)]:
        for method in filter(inspect.isfunction, vars(kind).values()):
            if not WATCHING.isdisjoint(
                getattr(inspect.unwrap(method), "__code__", method.__code__).co_names
            ):
                return True
    return False


def _why_watched(layer: Any) -> str | None:
    """Why each tensor of a call has to lie on the way to its result."""
    if layer.explain or any(map(vars(layer).get, HOOKS)):
        return "a message passing hook or an explainer is at work"
    for child in layer.modules():
        if child is not layer and modes.is_hooked(child):
            return "a child has a hook, which may want a message's gradient"
    return "its code takes or hooks a gradient" if _watches_gradients(layer._stock) else None


def _has_large(values: Sequence[Any]) -> bool:
    """Whether our product of one's rows would save more than the Python of the call costs."""
    for value in values:
        if isinstance(value, Tensor):
            count, least = value.numel(), LEAST_ELEMENTS[value.is_cuda]
            if count >= _DENSE_SHARE * least and is_tall(value):
                # With few edges too a GPU waits for the host, which would watch all of PyG's ops.
                waits = value.is_cuda and count < least and _has_small_graph(values)
                if not waits:
                    return True
    return False


def _has_small_graph(values: Sequence[Any]) -> bool:
    indices = [v for v in values if isinstance(v, Tensor) and v.dtype in INTEGERS and v.dim() == 2]
    return any(len(index) == 2 and _is_small(index, values) for index in indices)


def _driver(stock: type, name: str) -> Callable[..., Any]:
    def run(self: Any, *args: Any, **kwargs: Any) -> Any:
        # Looked up at each call, since PyG generates it when the first layer is made.
        own = getattr(stock, name)
        edge_index: Any = args[0] if args else kwargs.get("edge_index")
        if modes.is_eager():
            values = (*args[1:], *kwargs.values())
            if isinstance(edge_index, Tensor) and _is_small(edge_index, values):
                note_untraced("the graph is too small to gain")
                return own(self, *args, **kwargs)
        elif torch.compiler.is_compiling():
            return own(self, *args, **kwargs)
        with modes.paused(TallOps):
            if (reason := _why_watched(self) or why_untraceable(edge_index)) is None:
                with unasked():
                    return Trace(edge_index).run(lambda: own(self, *args, **kwargs))
        note_untraced(reason)
        return own(self, *args, **kwargs)

    run.__name__ = name
    return run


def _aggregate(stock: Any) -> Callable[..., Any]:
    plain = MessagePassing.aggregate

    @functools.wraps(plain)
    def run(self: Any, inputs: Any, index: Any, ptr: Any = None, dim_size: Any = None) -> Any:
        is_lazy = type(inputs) is Lazy
        is_usual = is_lazy or (type(inputs) is type(index) is Tensor and modes.is_eager())
        if is_usual and ptr is None and dim_size is not None and stock.aggregate is plain:
            module = self._modules.get("aggr_module")
            reduce = REDUCE_OF.get(type(module))
            if reduce is not None and is_lazy:
                if (out := aggregate(inputs, index, self.node_dim, dim_size, reduce)) is not None:
                    return out
            elif reduce is not None and not modes.is_hooked(module):
                # The ten calls that this spares pay for the look at a small graph's size.
                try:
                    return scatter(inputs, index, self.node_dim, dim_size, reduce)
                except (IndexError, RuntimeError, ValueError):
                    pass  # PyG's module raises it again, in its own words
        return stock.aggregate(self, inputs, index, ptr, dim_size)

    return run


def _forward(stock: Any) -> Callable[..., Any]:
    @functools.wraps(stock.forward)
    def forward(self: Any, *args: Any, **kwargs: Any) -> Any:
        is_large = modes.is_eager() and _has_large((*args, *kwargs.values()))
        if not (is_large and (self._parameters or self._modules.keys() - {"aggr_module"})):
            return stock.forward(self, *args, **kwargs)
        with unasked(), modes.paused(TallOps), TallOps(lambda: _why_watched(self) is not None):
            return stock.forward(self, *args, **kwargs)

    return forward


class Traced:
    """The second base of each class that `traced` makes."""

    _stock: Any


def _new(stock: type) -> Any:
    """Pickles name it."""
    return object.__new__(traced(stock))


@contextlib.contextmanager
def _as_stock(layer: Any) -> Any:
    kind, layer.__class__ = type(layer), layer._stock
    try:
        yield
    finally:
        layer.__class__ = kind


def _setstate(self: Any, state: dict[str, Any]) -> None:
    with _as_stock(self):  # for which PyG then generates its code
        self.__setstate__(state)


def _set_templates(self: Any, *args: Any, **kwargs: Any) -> None:
    with _as_stock(self):
        self._set_jittable_templates(*args, **kwargs)


def _setattr(self: Any, name: str, value: Any) -> None:
    self._stock.__setattr__(self, name, value)
    # Those two put PyG's `propagate` on the instance, and leave it there when they are done.
    if (
        name in ("explain", "decomposed_layers")
        and not self.explain
        and self.decomposed_layers == 1
    ):
        vars(self).pop("propagate", None)


def _reset_parameters(self: Any, *args: Any, **kwargs: Any) -> Any:
    fuse_conversion()
    return self._stock.reset_parameters(self, *args, **kwargs)


def _reduce_ex(self: Any, protocol: int) -> Any:
    return _new, (self._stock,), self.__getstate__()


def _scriptable(self: Any) -> Any:
    twin = object.__new__(self._stock)
    vars(twin).update(vars(self))
    return twin


@functools.cache
def traced(stock: Any) -> type:
    """A subclass of the same name. Its methods are its own, since PyG overwrites inherited ones."""
    members = {
        **{name: _driver(stock, name) for name in DRIVERS},
        "forward": _forward(stock),
        "reset_parameters": _reset_parameters,
        "_stock": stock,
        "_set_jittable_templates": _set_templates,
        "__setstate__": _setstate,
        "__setattr__": _setattr,
        "__reduce_ex__": _reduce_ex,
        "__prepare_scriptable__": _scriptable,
        "__module__": stock.__module__,
        "__qualname__": stock.__qualname__,
        "__doc__": stock.__doc__,
    }
    if stock.aggregate is MessagePassing.aggregate:
        members["aggregate"] = _aggregate(stock)
    return type(stock)(stock.__name__, (stock, Traced), members)
