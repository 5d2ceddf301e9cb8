"""A primitive: one kernel, its reference and its backward; and the one place that picks a route."""

import dataclasses
from collections.abc import Callable, Iterable, Sequence
from typing import Any, ClassVar, TypeVar

import torch
from torch import Tensor
from torch.utils.flop_counter import register_flop_formula
from typing_extensions import dataclass_transform

from gnnlayers._backend import modes
from gnnlayers._backend.edits import SavedResult
from gnnlayers._backend.fallback import fall_back, mode, strict, unasked
from gnnlayers._backend.modes import PLAIN, has_storage, is_lazy_zero
from gnnlayers._backend.modules import SERVED, why_unserved
from gnnlayers._backend.schema import Schema
from gnnlayers._backend.tensors import dense, why_redefined, written_out

ByName = dict[Any, Any]  # tensors or None, by the names that schema.py gives them
Needs = dict[Any, torch.Size]  # the shapes of those that want a gradient

Kind = TypeVar("Kind", bound="type[Primitive]")

_library = torch.library.Library("gnnlayers", "FRAGMENT")


def runs_direct(tensors: Sequence[Tensor | None]) -> bool:
    """Whether a kernel may read these tensors of one device, with nothing recording the call."""
    if not modes.is_eager():
        return False
    last: Any = None
    for tensor in tensors:
        if tensor is not None and tensor is not last:  # `are_readable`, without its call
            if type(last := tensor) not in PLAIN or not has_storage(tensor):
                return False
            if tensor.is_neg() or is_lazy_zero(tensor):
                return False
    return last.device in SERVED or why_unserved(last.device) is None


def _why_reference(tensors: Sequence[Tensor]) -> str | None:
    if modes.is_transformed():
        return "torch.func and forward-mode differentiation run on plain torch"
    if (reason := modes.why_only_torch()) is not None:
        return reason
    for tensor in tensors:
        if (reason := why_redefined(tensor)) is not None:
            return reason
    if not torch.compiler.is_compiling() and not all(map(has_storage, tensors)):
        return "batched gradients run on plain torch"
    return None if tensors[0].is_meta else why_unserved(tensors[0].device)


class Primitive:
    """One call of a kernel, whose fields are its checked arguments; see `primitive`."""

    _schema: ClassVar[Schema]
    _name: ClassVar[str]
    _op: ClassVar[Any]
    _track: ClassVar[Any]

    def allocate(self) -> list[Tensor]:
        """Makes the outputs: new, contiguous and unwritten. It is also the op's fake."""
        raise NotImplementedError

    def kernel(self) -> list[Tensor]:
        """Computes the outputs with the compiled core."""
        raise NotImplementedError

    def reference(self) -> list[Tensor]:
        """Computes the outputs in plain torch, which differentiates them by itself."""
        raise NotImplementedError

    def keep(self, saved: ByName, needs: Needs, outputs: list[Tensor]) -> Sequence[Any]:
        """Sets to None what `backward` does not read, and returns the outputs that it reads.

        One that keeps its first output keeps its inputs too, to find it again if it is edited.
        """
        return ()

    def backward(self, grads: Sequence[Any], needs: Needs, outputs: Sequence[Any]) -> ByName:
        """Each needed gradient, made of differentiable calls. An unused output's grad is None."""
        raise NotImplementedError

    def flops(self) -> int:
        """For `FlopCounterMode`, which counts matrix products alone."""
        return 0

    def tensors(self) -> ByName:
        tensors = self._schema.split(self)[0]
        return dict(zip(self._schema.names(len(tensors)), tensors, strict=True))

    def gradients_by_reference(self, grad: Tensor, needs: Iterable[Any]) -> ByName:
        """Of the first output."""
        again, inputs = torch.is_grad_enabled(), self.tensors()
        with torch.enable_grad():
            # Through aliases each derivative is partial, even if one input was made from another.
            wanted = {name: inputs[name].view_as(inputs[name]).requires_grad_() for name in needs}
            call = self._schema.join([*(inputs | wanted).values()], self._schema.split(self)[1])
            out = call.reference()[0]
        options: Any = {"create_graph": again, "materialize_grads": True}
        return dict(zip(wanted, torch.autograd.grad(out, [*wanted.values()], grad, **options)))  # noqa: B905

    def run(self) -> Sequence[Tensor]:
        """The outputs: from the kernel directly, through the registered op, or by the reference."""
        tensors, constants = self._schema.split(self)
        if runs_direct(tensors):
            if torch.is_grad_enabled():
                for tensor in tensors:
                    if tensor is not None and tensor.requires_grad:
                        return self._track((self, self.kernel, constants), *tensors)
            return self.kernel()

        given = [tensor for tensor in tensors if tensor is not None]
        if any(tensor.layout != torch.strided for tensor in given):
            return self._schema.join([*map(dense, tensors)], constants).run()
        if (reason := _why_reference(given)) is None:
            return self._op(*self._schema.to_arguments(self))
        fall_back(self._name, reason)
        return self.reference()

    @classmethod
    def _register(cls, name: str) -> None:
        cls._schema, cls._name = Schema(cls), f"gnnlayers::{name}"
        cls._track = modes.direct_apply(type(cls.__name__, (_Tracked,), {}))
        _library.define(name + cls._schema.text, tags=torch.Tag.pt2_compliant_tag)
        packet, call_of = getattr(torch.ops.gnnlayers, name), cls._schema.from_arguments
        cls._op = packet.default
        below = torch.compiler.disable(cls._below_autograd)
        _library.impl(name, below, "CompositeExplicitAutograd")
        _library.impl(name, torch.compiler.disable(cls._with_autograd), "Autograd")
        torch.library.register_fake(cls._name, lambda *a: call_of(*a).allocate(), lib=_library)
        register_flop_formula(packet, get_raw=True)(lambda *a, **_: call_of(*a).flops())

    @classmethod
    def _below_autograd(cls, *arguments: Any) -> list[Tensor]:
        tensors, constants = cls._schema.split(cls._schema.from_arguments(*arguments))
        return _unaliased(cls._schema.join([*map(written_out, tensors)], constants).kernel())

    @classmethod
    def _with_autograd(cls, *arguments: Any) -> list[Tensor]:
        call = cls._schema.from_arguments(*arguments)
        if modes.is_transformed():
            return call.reference()
        tensors, constants = cls._schema.split(call)

        def compute() -> list[Tensor]:
            if runs_direct(tensors):  # as in a compiled graph, which a second dispatch would slow
                return _unaliased(call.kernel())
            with modes.below_autograd():
                return cls._op(*arguments)

        if torch.is_grad_enabled() and any(t is not None and t.requires_grad for t in tensors):
            return list(cls._track((call, compute, constants), *tensors))
        return compute()


def _unaliased(outputs: list[Tensor]) -> list[Tensor]:
    """An op's outputs may not be parts of one tensor."""
    return [out if out.untyped_storage().nbytes() <= out.nbytes else out.clone() for out in outputs]


class _Tracked(torch.autograd.Function):
    """Keeps no tensor but through `save_for_backward`, which checkpoints and offloading rely on."""

    @staticmethod
    def forward(ctx: Any, given: Any, *tensors: Any) -> tuple[Tensor, ...]:
        call, compute, constants = given
        outputs, names, needs = compute(), call._schema.names(len(tensors)), {}
        saved = dict(zip(names, tensors))  # noqa: B905
        for name, tensor in saved.items():
            if tensor is not None and tensor.requires_grad:
                needs[name] = tensor.shape
        kept, result = call.keep(saved, needs, outputs), None
        if kept and kept[0] is outputs[0]:
            result = SavedResult(outputs[0])
            kept = [result.to_save(outputs[0]), *kept[1:]]
        # What `save_for_backward` and `set_materialize_grads` do, without their calls.
        ctx.to_save, ctx.materialize_grads = (*saved.values(), *kept), len(outputs) == 1
        ctx.call = call._schema, constants, names, needs, result, mode.unasked
        return tuple(outputs)

    @staticmethod
    def backward(ctx: Any, *grads: Any) -> tuple[Tensor | None, ...]:
        schema, constants, names, needs, result, is_unasked = ctx.call
        tensors, count = ctx.saved_tensors, len(names)
        call, outputs = schema.join(tensors[:count], constants), tensors[count:]
        if result is not None and result.is_stale():
            outputs = [*(again := call.run()), *outputs[len(again) :]]
        for grad in grads:
            if grad is not None and grad.layout != torch.strided:
                grads = tuple(map(dense, grads))
        if is_unasked:
            with strict(False), unasked():
                found = call.backward(grads, needs, outputs)
        else:
            found = call.backward(grads, needs, outputs)
        return None, *[found[name] if name in needs else None for name in names]


@dataclass_transform()
def primitive(name: str) -> Callable[[Kind], Kind]:
    """Makes a `Primitive` a dataclass, and registers it as the op `gnnlayers::<name>`, with a
    schema that comes from its fields. Saved programs hold both, so new fields need a new name."""

    def register(kind: Kind) -> Kind:
        dataclasses.dataclass(eq=False)(kind)._register(name)
        return kind

    return register
