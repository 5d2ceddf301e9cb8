"""The tensor that a message is written on. It has a shape and a type, and perhaps never values."""

import contextlib
import functools
import weakref
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.utils._pytree import tree_map_only

from gnnlayers._backend import modes
from gnnlayers._compiler.edges import Edges
from gnnlayers._compiler.expression import Expression, Leaf, Pointwise
from gnnlayers._compiler.lower import stored
from gnnlayers.graph import EDGE

_DESCRIBING = {"size", "dim", "numel", "__len__", "is_floating_point", "is_complex", "element_size"}
_NAMES = "shape ndim dtype device layout is_cuda is_cpu is_sparse is_nested requires_grad"
_PROPERTIES = {getattr(Tensor, name) for name in _NAMES.split()}


@functools.lru_cache(4096)
def describes(func: Any) -> bool:
    """Whether it asks for nothing that takes the values."""
    name = getattr(func, "__name__", "")
    return name in _DESCRIBING or (name == "__get__" and func.__self__ in _PROPERTIES)


class Origin(NamedTuple):
    """Of a view."""

    base: "Lazy"
    view: Callable[[Tensor], Tensor]


class Lazy(Tensor):
    edges: Edges
    expression: Expression
    tracks: bool  # whether autograd was on when it was made
    value: Tensor | None = None  # once it is real
    origin: Origin | None = None
    is_bypassed = False  # whether something was made of its expression, and not of its values
    views: "list[weakref.ref[Lazy]]"
    # As plain attributes, since asking torch takes two calls of a `__torch_function__`.
    shape: Any = None
    dtype: Any = None
    device: Any = None

    @staticmethod
    def of(edges: Edges, expression: Expression) -> "Lazy":
        def make() -> Lazy:
            shape = torch.Size([edges.count, *expression.tail])
            like: Any = {"dtype": expression.dtype, "device": edges.device}
            lazy = Tensor._make_wrapper_subclass(Lazy, shape, **like)
            vars(lazy).update(like, shape=shape)
            return lazy

        tracks = torch.is_grad_enabled()
        wanting = [tensor for tensor in expression.tensors if tracks and tensor.requires_grad]
        is_tracked = wanting and expression.dtype.is_floating_point
        lazy = _defer(make, edges, expression, *wanting) if is_tracked else make()
        lazy.edges, lazy.expression, lazy.tracks, lazy.views = edges, expression, tracks, []
        return lazy

    def dim(self) -> int:
        return len(self.shape)

    def size(self, dim: Any = None) -> Any:
        return self.shape if dim is None else self.shape[dim]

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        """Outside its trace, it only stands for its values."""
        if describes(func):
            with torch._C.DisableTorchFunctionSubclass():
                return func(*args, **kwargs or {})
        args, kwargs = with_values((args, kwargs or {}))
        return func(*args, **kwargs)

    @classmethod
    def __torch_dispatch__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        """As from TorchScript. Autograd is off here, so these values are not kept."""
        if func._schema.is_mutable and isinstance(args[0], Lazy):
            raise RuntimeError(
                f"{func} edits a message in compiled code; use its out-of-place form"
            )

        def values(lazy: Lazy) -> Tensor:
            with torch.no_grad():
                return stored(lazy.edges, lazy.current()).detach()

        args, kwargs = tree_map_only(Lazy, values, (args, kwargs or {}))
        return func(*args, **kwargs)

    def as_tensor(self) -> Tensor:
        """A view's is a view of its base's, so that an edit of one shows in the other."""
        if self.value is None:
            with torch.set_grad_enabled(self.tracks), modes.without_autocast(), self._hooks():
                if self.origin is not None:
                    self.value = self.origin.view(self.origin.base.as_tensor())
                else:
                    self.value = stored(self.edges, self.expression)
        return self.value

    def _hooks(self) -> Any:
        """A checkpoint that is given it must not count the tensors that computing it saves."""
        if modes.saved_tensors_hooks() == self.edges.hooks:
            return contextlib.nullcontext()
        return torch.autograd.graph.saved_tensors_hooks(
            *self.edges.hooks or (Tensor.detach, lambda t: t)
        )

    @property
    def is_computed(self) -> bool:
        return self.value is not None or (self.origin is not None and self.origin.base.is_computed)

    @property
    def has_aliases(self) -> bool:
        return self.origin is not None or any(view() is not None for view in self.views)

    def current(self) -> Expression:
        return self.computed() if self.is_computed else self.expression

    def computed(self) -> Pointwise:
        return Pointwise.of(Leaf(self.as_tensor(), EDGE, is_callers=False))

    def mark_edited(self) -> None:
        """Its place in autograd's graph is that of what it was."""
        with modes.without_torch_function():
            if (node := self.grad_fn) is not None:
                node.is_stale = True  # type: ignore[attr-defined]


def with_values(tree: Any) -> Any:
    """One that it misses, in some other container, goes on standing for its values."""
    if isinstance(tree, Tensor):
        return tree.as_tensor() if isinstance(tree, Lazy) else tree
    if type(tree) in (tuple, list):
        return type(tree)(map(with_values, tree))
    return {key: with_values(item) for key, item in tree.items()} if type(tree) is dict else tree


class _Deferred(torch.autograd.Function):
    """Gives a lazy tensor a place in autograd's graph. That serves only the code that no torch
    function leads to: a custom `Function`, a module's backward hook, or TorchScript."""

    @staticmethod
    def forward(
        ctx: Any, make: Callable[[], Lazy], edges: Edges, value: Any, *wanting: Tensor
    ) -> Lazy:
        ctx.edges, ctx.expression, ctx.is_stale = edges, value, False
        return make()

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> Any:
        if ctx.is_stale:
            raise RuntimeError("a message was edited in place and then passed to a custom Function")
        again = torch.is_grad_enabled()
        with torch.enable_grad():
            # Through aliases each derivative is partial, even if one tensor was made from another.
            aliases: list[Tensor] = []

            def alias(tensor: Tensor) -> Tensor:
                aliases.extend([tensor.view_as(tensor)] * tensor.requires_grad)
                return aliases[-1] if tensor.requires_grad else tensor

            out = stored(ctx.edges, ctx.expression.replaced(alias))
        return (
            None,
            None,
            None,
            *torch.autograd.grad(out, aliases, grad, create_graph=again, allow_unused=True),
        )


_defer = modes.direct_apply(_Deferred)
