"""An op, and the one function that picks its route: eager, registered or reference."""

import itertools
import typing
from collections.abc import Sequence
from typing import Any, ClassVar, Generic, NamedTuple, TypeVar

import torch
from torch import Tensor
from torch.utils.flop_counter import register_flop_formula

from gnnlayers._backend import modes
from gnnlayers._backend.edits import SavedResult
from gnnlayers._backend.fallback import fall_back
from gnnlayers._backend.modules import SERVED, why_unserved
from gnnlayers._backend.tensors import are_readable, dense, why_redefined

# Items are tensors or None. Each op knows which by position, so the checker is not asked to.
Tensors = Sequence[Any]
Options = TypeVar("Options", bound=tuple[Any, ...])

_SCHEMA_TYPES = {
    int: "SymInt",
    list[int]: "SymInt[]",
    bool: "bool",
    list[bool]: "bool[]",
    float: "float",
    str: "str",
    torch.device: "Device",
}


class Saved(NamedTuple):
    """What a backward formula knows of its forward call."""

    values: Tensors  # None where `keep` let go
    outputs: Tensors  # those that `keep` kept
    indices: Tensors
    shapes: Sequence[Any]  # of all values
    needs: Sequence[bool]  # which values want a gradient


def _why_reference(tensors: Sequence[Tensor]) -> str | None:
    if modes.is_transformed():
        return "torch.func and forward-mode differentiation run on plain torch"
    if (reason := modes.why_only_torch()) is not None:
        return reason
    for tensor in tensors:
        if (reason := why_redefined(tensor)) is not None:
            return reason
    if not torch.compiler.is_compiling() and not all(map(modes.has_storage, tensors)):
        return "batched gradients run on plain torch"
    return None if tensors[0].is_meta else why_unserved(tensors[0].device)


def runs_bare(values: Tensors) -> bool:
    """Whether a kernel may read these tensors or Nones, with nothing recording the call."""
    if not modes.is_eager() or (values[0].device not in SERVED and why_unserved(values[0].device)):
        return False
    return are_readable(values)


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

    def keep(
        self, values: Tensors, outputs: Tensors, needs: Sequence[bool], options: Options
    ) -> Tensors:
        """The values, with None for any that `backward` does not read; then outputs it reads.

        An op that keeps its first output keeps all values too, to find it again if it is edited.
        """
        return values

    def flops(self, values: Tensors, indices: Tensors, options: Options) -> int:
        """For `FlopCounterMode`, which counts matrix products alone."""
        return 0

    def __init__(self, name: str, options_type: type[Options]) -> None:
        self._name = f"gnnlayers::{name}"
        self._tracked = modes.bare_apply(self._make_function(name))
        self._register(options_type)
        self._registered = getattr(torch.ops.gnnlayers, name).default

    def __call__(self, values: Tensors, indices: Tensors, options: Options) -> Sequence[Tensor]:
        if runs_bare(values):
            if torch.is_grad_enabled():
                for value in values:
                    if value is not None and value.requires_grad:
                        # Cheaper than the registered op.
                        return self._tracked((indices, options), *values)
            return self.kernel(values, indices, options)

        values = list(map(dense, values))
        given = [value is not None for value in values]
        tensors = [value for value in values if value is not None]
        reason = _why_reference(tensors)
        if reason is None:  # torch's dispatcher writes out a lazy sign or zero
            return self._registered(tensors, given, list(indices), *options)
        fall_back(self._name, reason)
        return self.reference(values, indices, options)

    def _save(
        self, ctx: Any, values: Tensors, indices: Tensors, options: Options, outputs: Tensors
    ) -> None:
        needs, shapes = [], []
        for value in values:
            needs.append(value is not None and value.requires_grad)
            shapes.append(None if value is None else value.shape)
        kept, count, result = self.keep(values, outputs, needs, options), len(values), None
        if len(kept) > count and kept[count] is outputs[0]:
            result = SavedResult(outputs[0])
            kept = [*kept[:count], result.to_save(outputs[0]), *kept[count + 1 :]]
        ctx.save_for_backward(*kept)
        if len(outputs) > 1:
            ctx.set_materialize_grads(False)
        ctx.call = indices, shapes, needs, options, result

    def _differentiate(self, ctx: Any, grads: Tensors) -> list[Tensor | None]:
        indices, shapes, needs, options, result = ctx.call
        tensors, count = ctx.saved_tensors, len(needs)
        values, outputs = tensors[:count], tensors[count:]
        # A second derivative needs the result's history.
        if result is not None and (result.is_stale() or torch.is_grad_enabled()):
            outputs = [*(again := self(values, indices, options)), *outputs[len(again) :]]
        for grad in grads:
            if grad is not None and grad.layout != torch.strided:
                grads = list(map(dense, grads))
        return self.backward(grads, Saved(values, outputs, indices, shapes, needs), options)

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
        packet = getattr(torch.ops.gnnlayers, self._name.removeprefix("gnnlayers::"))
        register_flop_formula(packet, get_raw=True)(lambda *args, **_: self.flops(*unpack(*args)))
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
