"""A primitive whose gradients have kernels of their own."""

from collections.abc import Sequence
from typing import Any, ClassVar

import torch
from torch import Tensor

from gnnlayers._backend import core
from gnnlayers._backend.primitive import ByName, Needs, Primitive, primitive


class FusedPrimitive(Primitive):
    """Its first output is differentiable, by `gradients`, which is the op `<name>_backward`. That
    has no derivative itself, so under `create_graph` autograd differentiates `reference`, which may
    be made of other primitives."""

    _backward: ClassVar[Any]

    def gradients(self, grad: Tensor, needs: Sequence[str], outputs: list[Tensor]) -> ByName:
        """By the kernels, and contiguous. The last axis of `grad` is contiguous too."""
        raise NotImplementedError

    def gradient_flops(self, needs: Sequence[str]) -> int:
        """As `flops`, of `gradients`."""
        return 0

    def backward(self, grads: Sequence[Any], needs: Needs, outputs: Sequence[Any]) -> ByName:
        if grads[0] is None:
            return dict.fromkeys(needs)
        call = self._backward(self, grads[0], [*needs], [*outputs])
        found = call.reference() if torch.is_grad_enabled() else call.run()
        return dict(zip(needs, found, strict=True))

    @classmethod
    def _register(cls, name: str) -> None:
        super()._register(name)
        fields = {"call": cls, "grad": Tensor, "needs": Sequence[str], "outputs": list[Tensor]}
        kind = type(f"{cls.__name__}Backward", (_Backward,), {"__annotations__": fields})
        cls._backward = primitive(f"{name}_backward")(kind)


class _Backward(Primitive):
    call: FusedPrimitive
    grad: Tensor
    needs: Sequence[str]
    outputs: list[Tensor]

    def allocate(self) -> list[Tensor]:
        inputs = self.call.tensors()
        return [core.empty_like(inputs[name]) for name in self.needs]

    def kernel(self) -> list[Tensor]:
        grad = self.grad if self.grad.stride(-1) == 1 else self.grad.contiguous()
        found = self.call.gradients(grad, self.needs, self.outputs)
        return [found[name] for name in self.needs]

    def flops(self) -> int:
        return self.call.gradient_flops(self.needs)

    def reference(self) -> list[Tensor]:
        return [*self.call.gradients_by_reference(self.grad, self.needs).values()]
