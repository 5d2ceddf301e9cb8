"""What torch is doing around a call. The only file that asks torch's private functions."""

import torch
from torch import Tensor
from torch.autograd import forward_ad

_PLAIN = (Tensor, torch.nn.Parameter)


def is_traced() -> bool:
    """Whether something records or intercepts ops, to which a bare kernel call is invisible."""
    return (
        torch.compiler.is_compiling()
        or torch._C._len_torch_dispatch_stack() > 0
        or torch._C._get_tracing_state() is not None
    )


def is_transformed() -> bool:
    """Whether a `torch.func` transform or forward-mode differentiation is active."""
    return torch._C._are_functorch_transforms_active() or forward_ad._current_level >= 0


def is_batched(tensor: Tensor) -> bool:
    """Whether this is one of autograd's batched gradients, which have no memory of their own."""
    return not torch.compiler.is_compiling() and not torch._C._has_storage(tensor)


def is_plain(tensor: Tensor) -> bool:
    return type(tensor) in _PLAIN and not tensor.is_meta


def is_capturing(device: torch.device) -> bool:
    return device.type == "cuda" and torch.cuda.is_current_stream_capturing()


def can_read(tensor: Tensor) -> bool:
    """Whether the host may look at the tensor's values."""
    return not is_traced() and is_plain(tensor) and not is_capturing(tensor.device)


def can_keep(tensor: Tensor) -> bool:
    """Whether what is computed from the tensor now is a real tensor that may outlive the call."""
    return can_read(tensor) and not is_transformed()


def read(tensor: Tensor) -> list[int]:
    """The values of a short integer vector, in one transfer where that is possible."""
    return tensor.tolist() if torch._C._has_storage(tensor) else [int(v) for v in tensor]


def current_stream(device: torch.device) -> int:
    return torch._C._cuda_getCurrentRawStream(device.index) if device.type == "cuda" else 0
