"""Lets callers edit tensors in place, though a backward pass is still to read them."""

from collections.abc import Sequence

import torch
from torch import Tensor

from gnnlayers._backend import modes


def snapshot(tensor: Tensor, *others: Tensor | None) -> Tensor:
    """A caller's tensor, for an op that saves it if it or one of the `others` wants a gradient.

    PyG's code saves a gathered copy instead, so its users may go on with `h += conv(h)`.
    """
    if not torch.is_grad_enabled():
        return tensor
    if tensor.requires_grad:
        # Autograd forbids editing a leaf. A compiled call may later be given another tensor.
        return tensor if not torch.compiler.is_compiling() and tensor.is_leaf else tensor.clone()
    saved = any(other is not None and other.requires_grad for other in others)
    return tensor.clone() if saved else tensor


def _is_real(tensor: Tensor) -> bool:
    return modes.is_eager() and not isinstance(tensor, modes.TRACED) and not tensor.is_inference()


def shape_only(tensor: Tensor | None) -> Tensor | None:
    """What to save of a tensor whose values backward does not use, so that they may change."""
    return tensor.data if tensor is not None and _is_real(tensor) else tensor


class SavedResult:
    """An op's result that its backward reads, and that the caller may edit.

    Autograd would refuse the edited tensor. `to_save` is an alias that it does not check, or
    under a tracer a copy. Either lacks the result's history.
    """

    def __init__(self, result: Tensor) -> None:
        self._twin = None
        if _is_real(result):
            self._twin = result.detach()  # which shares the version, also without the memory
            self._twin.data = result.new_empty(0)
            self._version = result._version

    def to_save(self, result: Tensor) -> Tensor:
        return result.clone() if self._twin is None else result.data

    def is_stale(self) -> bool:
        return self._twin is not None and self._twin._version != self._version


def reshaped_result(out: Tensor, shape: Sequence[int]) -> Tensor:
    """A new, contiguous result that no op has saved, in another shape, but not as a view.

    Editing a view in place drops its hooks, by which FSDP gathers a layer's parameters.
    """
    return modes.untracked_view(out, shape) if modes.is_eager() else out.reshape(shape)
