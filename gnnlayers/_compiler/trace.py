"""Runs a user's `message` and `aggregate` on lazy tensors.

A gather by `edge_index` gives a lazy tensor, torch's functions on that build an expression, and a
scatter by `edge_index` computes it. A function without a rule gets real tensors, so the worst case
is PyG's.
"""

import contextlib
import functools
import inspect
import math
import weakref
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode
from torch.utils.weak import TensorWeakRef

from gnnlayers._backend import are_readable, modes, why_unserved
from gnnlayers._compiler.builders import takes
from gnnlayers._compiler.dense import FASTER
from gnnlayers._compiler.edges import Edges
from gnnlayers._compiler.expression import Expression, Mapped
from gnnlayers._compiler.lazy import Lazy, Origin, describes, with_values
from gnnlayers._compiler.lower import NARROW
from gnnlayers._compiler.route import note

# These need a message to lie on the way to the result, as a fused one does not.
WATCHING = {"register_hook", "retain_grad", "grad"}
_EDITING = {
    "__setitem__",
    *(f"__i{name}__" for name in ("add", "sub", "mul", "truediv", "pow", "and", "or")),
}
_UPDATING = "batch_norm", "instance_norm"  # their statistics


class Call(NamedTuple):
    func: Any
    name: str  # without the underscore of an edit in place
    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    in_place: bool

    @staticmethod
    def of(func: Any, args: Any, kwargs: dict[str, Any]) -> "Call":
        name = getattr(func, "__name__", "")
        is_edit = name.endswith("_") and not name.endswith("__")
        in_place = is_edit or bool(kwargs.get("inplace"))
        return Call(func, name[:-1] if is_edit else name, args, kwargs, in_place)

    def edited(self) -> Iterator[Tensor]:
        if self.name in _UPDATING:
            return _tensors([*self.args[1:], *self.kwargs.values()])
        edits_first = self.in_place or self.name in _EDITING
        return _tensors(self.args[:1] if edits_first else [self.kwargs.get("out")])

    def run(self, change: Callable[[Any], Any]) -> Any:
        """Out of place, with each argument changed."""
        func, kwargs = self.func, {k: change(v) for k, v in self.kwargs.items() if k != "inplace"}
        if self.in_place and "inplace" not in self.kwargs:
            func = getattr(Tensor, self.name, None) or getattr(torch.nn.functional, self.name)
        return func(*map(change, self.args), **kwargs)


class _Rule(NamedTuple):
    apply: Callable[..., Any]
    on_real: bool


_rules: dict[str, list[_Rule]] = {}


def rule(names: str, on_real: bool = False) -> Callable[[Any], Any]:
    """A rule takes the trace, the call, and then the torch function's own arguments. It gives the
    result, or None to pass. With `on_real` it also sees calls that have no lazy tensor."""

    def register(apply: Any) -> Any:
        for name in names.split():
            _rules.setdefault(name, []).append(_Rule(apply, on_real))
        return apply

    return register


def _tensors(values: Any) -> Iterator[Tensor]:
    for value in values:
        if isinstance(value, Tensor):
            yield value
        elif isinstance(value, list | tuple):
            yield from _tensors(value)


@functools.lru_cache(4096)
def _is_torchs(func: Any) -> bool:
    """A user's function may have a rule's name, and so has an op whose arguments are others."""
    return (
        inspect.isroutine(func)
        and (getattr(func, "__module__", None) or "torch").split(".")[0] == "torch"
    )


@functools.lru_cache(4096)
def _concerns_real(func: Any) -> bool:
    """Whether a call without keywords can matter to a trace, though it has no lazy tensor."""
    call = Call.of(func, (), {})
    has_rule = any(rule.on_real for rule in _rules.get(call.name, ()))
    return has_rule or func in FASTER or call.in_place or call.name in (*_EDITING, *_UPDATING)


def why_untraceable(edge_index: Any) -> str | None:
    if not (modes.is_eager() or modes.is_replayed()):
        return "something else traces it"
    is_index = type(edge_index) is Tensor and edge_index.dtype in (torch.int64, torch.int32)
    if not (is_index and edge_index.layout == torch.strided and are_readable([edge_index])):
        return "edge_index is no plain tensor"
    # One edge would pass for a constant that broadcasts.
    if edge_index.dim() != 2 or len(edge_index) != 2 or edge_index.shape[1] < 2:
        return "edge_index is not [2, E] with at least two edges"
    return why_unserved(edge_index.device)


def _before_real(call: Call, lazies: list[Lazy]) -> None:
    if call.name in WATCHING and any(lazy.is_bypassed for lazy in lazies):
        raise RuntimeError(
            f"{call.name} is given a message that has been fused into a later one; "
            "call it before that message is used, or restore this layer"
        )
    pending = [lazy.expression for lazy in lazies if not lazy.is_computed]
    if any(math.prod(value.tail) > NARROW for value in pending):
        note("split" if any(isinstance(value, Mapped) for value in pending) else "store", call.name)


class Trace(TorchFunctionMode):
    def __init__(self, edge_index: Tensor) -> None:
        super().__init__()
        self.edges, self._tracks = Edges(edge_index), torch.is_grad_enabled()
        self._made: list[Any] = []  # weakly; a plain weak reference to a tensor can crash torch 2.8
        self.zeros: dict[int, Tensor] = {}  # by their ids; new, and as yet seen by no function
        self.ones: Tensor | None = None  # if the last function made them, after such zeros
        self.towers: dict[tuple[int, int], Any] = {}  # tensors and their parts, by id and version

    def run(self, function: Callable[[], Any]) -> Any:
        """Nothing lazy outlives it."""
        try:
            with self:
                result = function()
            result = with_values(result) if self._made else result
            self._finish()
        finally:
            self.edges.siblings = None
        return result

    def is_in_charge(self) -> bool:
        """A switch of either means a custom Function or a checkpoint, whose ops must be torch's."""
        is_alike = torch.is_grad_enabled() == self._tracks
        return is_alike and modes.saved_tensors_hooks() == self.edges.hooks

    def _lazies(self) -> list[Lazy]:
        return [lazy for made in self._made if (lazy := made()) is not None]

    def _finish(self) -> None:
        """What the user has kept, as on `self`, becomes a real tensor in place."""
        kept = [(lazy, lazy.as_tensor()) for lazy in self._lazies()]
        self._made.clear()
        self.zeros.clear()
        self.towers.clear()
        for lazy, _ in kept:
            lazy.origin, lazy.views = None, []
        for lazy, value in kept:
            # If autograd holds it too, it goes on standing for its values.
            with contextlib.suppress(RuntimeError), modes.without_torch_function():
                torch.utils.swap_tensors(lazy, value.view_as(value))

    def lazy(self, expression: Expression) -> Lazy:
        lazy = Lazy.of(self.edges, expression)
        self._made.append(TensorWeakRef(lazy))
        return lazy

    def view(self, base: Lazy, expression: Expression, make: Callable[[Tensor], Tensor]) -> Lazy:
        """`make` is how a real one would be made of its base."""
        lazy = self.lazy(expression)
        lazy.origin = Origin(base, make)
        base.views.append(weakref.ref(lazy))
        return lazy

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if describes(func):
            return func(*args, **kwargs)
        if not (types or kwargs or self.zeros):
            is_row = func is Tensor.__getitem__ and type(args[1]) is int
            if is_row or not _concerns_real(func):
                return func(*args)
        call, tensors = Call.of(func, args, kwargs), [*_tensors([*args, *kwargs.values()])]
        lazies = [tensor for tensor in tensors if type(tensor) is Lazy]
        for tensor in call.edited():
            self._before_edit(tensor)
        for tensor in tensors[call.name.startswith(("scatter", "index_add")) :]:
            self.zeros.pop(id(tensor), None)

        is_own = self.is_in_charge()
        result = self._by_rule(call, lazies) if is_own else None
        self.ones = result if self.zeros and call.name in ("ones", "new_ones") else None
        if result is not None:
            return result
        for tensor in tensors[:1]:
            self.zeros.pop(id(tensor), None)
        if lazies:
            _before_real(call, lazies)
            args, kwargs = with_values((args, kwargs))
        return (FASTER.get(func, func) if is_own else func)(*args, **kwargs)

    def _by_rule(self, call: Call, lazies: list[Lazy]) -> Any:
        if call.kwargs.get("out") is not None or any(
            lazy.edges is not self.edges for lazy in lazies
        ):
            return None
        for apply, on_real in _rules.get(call.name, ()):
            is_for_it = (lazies or on_real) and _is_torchs(call.func)
            if not (is_for_it and takes(apply, 2 + len(call.args), *call.kwargs)):
                continue
            if (result := apply(self, call, *call.args, **call.kwargs)) is not None:
                for lazy in lazies:
                    lazy.is_bypassed |= not lazy.is_computed and result is not lazy
                return result
        return None

    def _before_edit(self, tensor: Tensor) -> None:
        """Computes what still needs the old values."""
        if isinstance(tensor, Lazy):
            for each in (tensor, *([tensor.origin.base] if tensor.origin else [])):
                each.mark_edited()
            if not tensor.is_computed:
                return
            tensor = tensor.as_tensor()
        if tensor.layout == torch.strided and id(tensor) not in self.zeros:
            memory = tensor.untyped_storage().data_ptr()
            indices = [*_tensors([self.edges.edge_index, self.edges.relation])]
            for lazy in self._lazies():
                needed = [] if lazy.is_computed else [*lazy.expression.tensors, *indices]
                if any(each.untyped_storage().data_ptr() == memory for each in needed):
                    lazy.as_tensor()
