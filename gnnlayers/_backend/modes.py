"""What torch is doing around a call. The only file that asks torch's private functions."""

from collections.abc import Callable
from typing import Any, TypeVar

import torch
from torch import Tensor
from torch.autograd import forward_ad
from torch.compiler import is_compiling, is_exporting
from torch.fx.experimental.symbolic_shapes import statically_known_true

Built = TypeVar("Built")

PLAIN = (Tensor, torch.nn.Parameter)

# False for autograd's batched gradients, and for tensors that torch.func has wrapped.
has_storage = torch._C._has_storage
any_autocast = torch._C._is_any_autocast_enabled
# Of CUDA, by a device's number. A torch without CUDA lacks them.
current_device: Any = getattr(torch._C, "_cuda_getDevice", None)
current_stream: Any = getattr(torch._C, "_cuda_getCurrentRawStream", None)
_stream_is_capturing: Any = getattr(torch._C, "_cuda_isCurrentStreamCapturing", None)
# Bound once, since every call asks these several times.
_dispatch_modes = torch._C._len_torch_dispatch_stack
_jit_trace = torch._C._get_tracing_state
_functorch_is_active = torch._C._are_functorch_transforms_active


def is_traced() -> bool:
    """Whether something records or intercepts ops, to which a bare kernel call is invisible."""
    return is_compiling() or _dispatch_modes() > 0 or _jit_trace() is not None


def is_transformed() -> bool:
    """Whether a `torch.func` transform or forward-mode differentiation is active."""
    return _functorch_is_active() or forward_ad._current_level >= 0


def is_eager() -> bool:
    """Neither traced nor transformed. Spelled out, since every call asks it several times."""
    return not (
        is_compiling()
        or _dispatch_modes() > 0
        or _jit_trace() is not None
        or _functorch_is_active()
        or forward_ad._current_level >= 0
    )


# Constant, so that it really runs: some releases of torch.compile take `is_exporting` for true.
@torch.compiler.assume_constant_result
def _exports() -> bool:
    return is_exporting()


def is_for_speed() -> bool:
    """Eager or compiled: nobody reads which ops run, as they would in an export or a transform."""
    return not (_exports() or is_transformed()) if is_compiling() else is_eager()


def may_reach(size: int, bound: int) -> bool:
    """`size >= bound`, which a dynamic size is taken to be, so that no guard recompiles."""
    return not statically_known_true(size < bound) if is_compiling() else size >= bound


def is_capturing(device: torch.device) -> bool:
    return device.type == "cuda" and _stream_is_capturing()


def lasting_stream(device: torch.device) -> int | None:
    """The stream on which what is built for `device` now may be kept; None if it may not."""
    if not is_eager():
        return None
    if device.type != "cuda":
        return 0
    return None if _stream_is_capturing() else current_stream(device.index)


def _has_values(tensor: Tensor) -> bool:
    return type(tensor) in PLAIN and (
        not _stream_is_capturing() if tensor.is_cuda else not tensor.is_meta
    )


def can_read(tensor: Tensor) -> bool:
    """Whether the host may look at the tensor's values."""
    return not is_traced() and _has_values(tensor)


def can_keep(tensor: Tensor) -> bool:
    """Whether what is computed from the tensor now is a real tensor that may outlive the call."""
    return is_eager() and _has_values(tensor)


def outside_inference(build: Callable[[], Built]) -> Built:
    """`build()`, such that what is kept while validating can serve training too."""
    if is_compiling() or not torch.is_inference_mode_enabled():
        return build()
    with torch.inference_mode(False), torch.no_grad():
        return build()


def read(tensor: Tensor) -> list[int]:
    """The values of a short integer vector, in one transfer where that is possible."""
    return tensor.tolist() if has_storage(tensor) else [int(v) for v in tensor]


def allows_tf32() -> bool:
    return torch._C._get_fp32_precision_getter("cuda", "matmul") == "tf32"


def bare_apply(function: Any) -> Any:
    """An `autograd.Function`'s `apply`, without the preamble that serves torch.func."""
    return super(torch.autograd.Function, function).apply
