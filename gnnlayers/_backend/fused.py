"""An op whose gradients have kernels of their own."""

import typing
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from gnnlayers._backend import kernels
from gnnlayers._backend.op import Op, Options, Saved, Tensors


class FusedOp(Op[Options]):
    """Its first output is differentiable, by `gradients`. Those have no derivative themselves, so
    under `create_graph` autograd differentiates `reference`, which may be made of other ops."""

    def gradients(
        self, values: Tensors, grad: Tensor, indices: Tensors, options: Options, outs: Tensors
    ) -> None:
        """Writes the values' gradients to the contiguous `outs`, which are None where not wanted.

        `values` are what `keep` gave, and the last axis of `grad` is contiguous.
        """
        raise NotImplementedError

    def gradient_flops(self, values: Tensors, needs: Sequence[bool], options: Options) -> int:
        """As `flops`, of `gradients`."""
        return 0

    def __init__(self, name: str, options_type: type[Options]) -> None:
        super().__init__(name, options_type)
        fields = [*typing.get_type_hints(options_type).items(), ("needs", list[bool])]
        self._options_type: Any = options_type
        self._with_needs: Any = typing.NamedTuple("GradientOptions", fields)  # type: ignore[misc]
        self._gradient = _Gradient(self, f"{name}_gradient")

    def backward(self, grads: Tensors, saved: Saved, options: Options) -> list[Tensor | None]:
        if grads[0] is None:
            return [None] * len(saved.needs)
        route = self._gradient.reference if torch.is_grad_enabled() else self._gradient
        values = [grads[0], *saved.values, *saved.outputs]
        found = route(values, saved.indices, self._with_needs(*options, list(saved.needs)))
        return _spread(found, saved.needs)


def _spread(tensors: Tensors, needs: Sequence[bool]) -> list[Tensor | None]:
    remaining = iter(tensors)
    return [next(remaining) if need else None for need in needs]


class _Gradient(Op[Any]):
    """The upstream gradient and what the op kept -> the gradients that are needed."""

    differentiable = False

    def __init__(self, op: FusedOp[Any], name: str) -> None:
        super().__init__(name, op._with_needs)
        self._op = op

    def allocate(self, values: Tensors, indices: Tensors, options: Any) -> list[Tensor]:
        pairs = zip(values[1:], options.needs, strict=False)
        return [kernels.empty(value, *value.shape) for value, need in pairs if need]

    def kernel(self, values: Tensors, indices: Tensors, options: Any) -> list[Tensor]:
        outs, own = self.allocate(values, indices, options), self._op._options_type(*options[:-1])
        grad = kernels.with_dense_rows(values[0])
        self._op.gradients(values[1:], grad, indices, own, _spread(outs, options.needs))
        return outs

    def flops(self, values: Tensors, indices: Tensors, options: Any) -> int:
        own = self._op._options_type(*options[:-1])
        return self._op.gradient_flops(values[1:], options.needs, own)

    def reference(self, values: Tensors, indices: Tensors, options: Any) -> list[Tensor]:
        again, needs = torch.is_grad_enabled(), options.needs
        with torch.enable_grad():
            # Through aliases each derivative is partial, even if one value was made from another.
            inputs = [
                value.view_as(value).requires_grad_() if need else value
                for value, need in zip(values[1:], needs, strict=False)
            ]
            out = self._op.reference(inputs, indices, self._op._options_type(*options[:-1]))[0]
        wanted = [value for value, need in zip(inputs, needs, strict=True) if need]
        return list(
            torch.autograd.grad(out, wanted, values[0], create_graph=again, materialize_grads=True)
        )
