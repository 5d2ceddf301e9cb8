"""Which tensors a kernel can read, and in what type it sums them.

Some tensors' memory is not their value. Torch keeps a negation or a gradient of zeros as a
flag, and a sparse, batched or wrapped tensor has no memory of its own.
"""

from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor

from gnnlayers._backend import modes
from gnnlayers._backend.modes import PLAIN, has_storage, is_lazy_zero
from gnnlayers._backend.modules import why_unserved

# Numbered as the core's DType is.
FLOATS = {torch.float16: 0, torch.bfloat16: 1, torch.float32: 2, torch.float64: 3}


def accumulator(dtype: torch.dtype) -> torch.dtype:
    return torch.float64 if dtype == torch.float64 else torch.float32


def cast(tensor: Tensor, dtype: torch.dtype) -> Tensor:
    """`tensor.to(dtype)`, whose dispatch a small graph's call cannot spare when it does nothing."""
    return tensor if tensor.dtype == dtype else tensor.to(dtype)


def wants_gradient(*tensors: Tensor | None) -> bool:
    """Whether any of them does."""
    for tensor in tensors:
        if tensor is not None and tensor.requires_grad:
            return torch.is_grad_enabled()
    return False


def are_readable(tensors: Iterable[Tensor | None]) -> bool:
    """Whether each one's address and strides lead to its values."""
    for tensor in tensors:
        if tensor is not None and (
            type(tensor) not in PLAIN
            or not has_storage(tensor)
            or tensor.is_neg()
            or is_lazy_zero(tensor)
        ):
            return False
    return True


# Constant, since torch.compile cannot compare methods.
@torch.compiler.assume_constant_result
def _overrides_ops(kind: type[Tensor]) -> bool:
    if hasattr(kind, "as_tensor"):
        return False  # PyG's `EdgeIndex` and `Index` hand on any op that they do not know
    hooks = "__torch_function__", "__torch_dispatch__"
    added = [base for base in kind.__mro__ if base not in torch.nn.Parameter.__mro__]
    return any(hook in vars(base) for base in added for hook in hooks)


def why_redefined(value: Any) -> str | None:
    """Of a subclass with its own version of torch's ops, as a quantized or a distributed tensor is.
    It has none of our ops. None for any other value."""
    kind = type(value)
    if kind in modes.PLAIN_OR_TRACED or not isinstance(value, Tensor) or not _overrides_ops(kind):
        return None
    return f"{kind.__name__} redefines torch's ops"


def why_without_kernels(value: Any) -> str | None:
    """Why a layer that gets this input is served best by PyG's own code; None for no tensor."""
    if (reason := modes.why_only_torch() or why_redefined(value)) is not None:
        return reason
    return why_unserved(value.device) if isinstance(value, Tensor) and not value.is_meta else None


def has_unusual_parameter(module: torch.nn.Module) -> bool:
    """Whether one of its own is sparse or redefines ops, and so suits only the module's code."""
    for value in module._parameters.values():
        if value is None:
            continue
        if value.layout != torch.strided or (type(value) not in PLAIN and why_redefined(value)):
            return True
    return False


def dense(value: Any) -> Any:
    """A sparse tensor with its zeros written out; anything else as it is."""
    is_sparse = isinstance(value, Tensor) and value.layout != torch.strided
    return value.to_dense() if is_sparse else value


def written_out(tensor: Tensor | None) -> Tensor | None:
    """Without a lazy sign or zero. Torch's dispatcher sees to that, but not in every list."""
    if tensor is not None and is_lazy_zero(tensor):
        return torch.zeros(tensor.shape, dtype=tensor.dtype, device=tensor.device)
    return tensor if tensor is None else tensor.resolve_neg()


def unwrapped(index: Tensor) -> Tensor:
    """The tensor inside PyG's `EdgeIndex` or `Index`; any other as it is."""
    return index if type(index) is Tensor or not hasattr(index, "as_tensor") else index.as_tensor()


def plain_index(index: Tensor) -> Tensor:
    """An index or a mask that a kernel can read. A tracer's or a transform's stays as it is."""
    index = unwrapped(index)
    if not modes.is_eager() or are_readable([index]) or index.layout != torch.strided:
        return index
    if isinstance(index, modes.TRACED):
        return index
    copy = torch.empty(index.shape, dtype=index.dtype, device=index.device)
    copy.copy_(index)  # whose result a subclass would wrap again
    return copy
