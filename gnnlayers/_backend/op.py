"""An op, and the one function that picks its route: eager, registered or reference."""

import itertools
import typing
from collections.abc import Sequence
from typing import Any, ClassVar, Generic, NamedTuple, TypeVar

import torch
from torch import Tensor

from gnnlayers._backend import modes
from gnnlayers._backend.fallback import fall_back
from gnnlayers._backend.modules import why_unserved

# Items are tensors or None. Each op knows which by position, so the checker is not asked to.
Tensors = Sequence[Any]
Options = TypeVar("Options", bound=tuple[Any, ...])

_SCHEMA_TYPES = {
    int: "SymInt",
    list[int]: "SymInt[]",
    bool: "bool",
    str: "str",
    torch.device: "Device",
}


class Saved(NamedTuple):
    """What a backward formula knows of its forward call."""

    values: Tensors  # None where `keeps` let go
    outputs: Tensors  # empty unless `keeps_outputs`
    indices: Tensors
    shapes: Sequence[Any]  # of all values
    needs: Sequence[bool]  # which values want a gradient


class Op(Generic[Options]):
    """A function `op(values, indices, options) -> outputs`, registered as `gnnlayers::<name>`.

    `values` are the tensors that autograd tracks; the first is never None and names the device.
    `indices` are integer tensors that the library owns and never changes. `options` is a named
    tuple of scalars. Outputs are new, contiguous tensors.
    """

    differentiable: ClassVar[bool] = True

    def kernel(self, values: Tensors, indices: Tensors, options: Options) -> list[Tensor]:
        """Computes the outputs with the compiled core."""
        raise NotImplementedError

    def allocate(self, values: Tensors, indices: Tensors, options: Options) -> list[Tensor]:
        """Makes the outputs, unwritten. It is also the op's fake."""
        raise NotImplementedError

    def reference(self, values: Tensors, indices: Tensors, options: Options) -> list[Tensor]:
        """Computes the outputs in plain torch, which differentiates them by itself."""
        raise NotImplementedError

    def backward(self, grads: Tensors, saved: Saved, options: Options) -> list[Tensor | None]:
        """The values' gradients, made of differentiable ops. An unused output's grad is None."""
        raise NotImplementedError

    def keeps(self, needs: Sequence[bool], options: Options) -> Sequence[bool]:
        """Which values `backward` reads."""
        return [True] * len(needs)

    def keeps_outputs(self, options: Options) -> bool:
        return False

    def __init__(self, name: str, options_type: type[Options]) -> None:
        self._name = f"gnnlayers::{name}"
        self._eager = self._make_function(name)
        self._register(options_type)
        self._registered = getattr(torch.ops.gnnlayers, name).default

    def __call__(self, values: Tensors, indices: Tensors, options: Options) -> Sequence[Tensor]:
        first = values[0]
        reason = None if first.is_meta else why_unserved(first.device)
        if modes.is_transformed():
            reason = "torch.func and forward-mode differentiation run on plain torch"
        plain, tracked = not modes.is_traced(), False
        for value in values:
            if value is not None:
                plain = plain and modes.is_plain(value)
                tracked = tracked or value.requires_grad
                if modes.is_batched(value):
                    reason = "batched gradients run on plain torch"

        if reason is not None:
            fall_back(self._name, reason)
            return self.reference(values, indices, options)
        if not plain:
            given = [value is not None for value in values]
            tensors = [value for value in values if value is not None]
            return self._registered(tensors, given, list(indices), *options)
        if tracked and torch.is_grad_enabled():
            # A third of the registered op's host time.
            return self._eager.apply((indices, options), *values)
        return self.kernel(values, indices, options)

    def _save(
        self, ctx: Any, values: Tensors, indices: Tensors, options: Options, outputs: Tensors
    ) -> None:
        needs = [value is not None and value.requires_grad for value in values]
        keeps = self.keeps(needs, options)
        kept = [value if keep else None for value, keep in zip(values, keeps, strict=True)]
        ctx.save_for_backward(*kept, *(outputs if self.keeps_outputs(options) else ()))
        ctx.set_materialize_grads(False)
        shapes = [None if value is None else value.shape for value in values]
        ctx.call = indices, shapes, needs, options

    def _differentiate(self, ctx: Any, grads: Tensors) -> list[Tensor | None]:
        indices, shapes, needs, options = ctx.call
        if all(grad is None for grad in grads):
            return [None] * len(needs)
        tensors, count = ctx.saved_tensors, len(needs)
        saved = Saved(tensors[:count], tensors[count:], indices, shapes, needs)
        return self.backward(grads, saved, options)

    def _make_function(self, name: str) -> Any:
        def forward(ctx: Any, rest: tuple[Tensors, Options], *values: Any) -> tuple[Tensor, ...]:
            outputs = self.kernel(values, *rest)
            self._save(ctx, values, *rest, outputs)
            return tuple(outputs)

        def backward(ctx: Any, *grads: Any) -> tuple[Tensor | None, ...]:
            return None, *self._differentiate(ctx, grads)

        methods = {"forward": staticmethod(forward), "backward": staticmethod(backward)}
        return type(name.title().replace("_", ""), (torch.autograd.Function,), methods)

    def _register(self, options_type: Any) -> None:
        # Autograd does not look into a list that may hold None, so values travel without the gaps.
        def unpack(tensors: Tensors, given: list[bool], indices: Tensors, *rest: Any) -> Any:
            remaining = iter(tensors)
            return [next(remaining) if g else None for g in given], indices, options_type(*rest)

        fields = typing.get_type_hints(options_type)
        scalars = "".join(f", {_SCHEMA_TYPES[kind]} {field}" for field, kind in fields.items())
        op = torch.library.custom_op(
            self._name,
            lambda *args: self.kernel(*unpack(*args)),
            mutates_args=(),
            schema=f"(Tensor[] values, bool[] given, Tensor?[] indices{scalars}) -> Tensor[]",
        )
        op.register_fake(lambda *args: self.allocate(*unpack(*args)))
        if not self.differentiable:
            return

        def setup(ctx: Any, inputs: tuple[Any, ...], output: Tensors) -> None:
            values, indices, options = unpack(*inputs)
            self._save(ctx, values, indices, options, output)
            ctx.given = inputs[1]

        def backward(ctx: Any, grads: Tensors) -> tuple[Any, ...]:
            # torch wants None for each other argument, and a list of them for a list of tensors.
            rest = [
                [None] * len(need) if isinstance(need, list) else None
                for need in ctx.needs_input_grad[1:]
            ]
            return list(itertools.compress(self._differentiate(ctx, grads), ctx.given)), *rest

        op.register_autograd(backward, setup_context=setup)
