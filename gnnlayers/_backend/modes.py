"""What torch is doing around a call. The only file that asks torch's private functions."""

import itertools
import operator
import traceback
from collections.abc import Callable, Sequence
from typing import Any, TypeVar

import torch
from torch import Tensor
from torch._subclasses.fake_tensor import FakeTensor
from torch._subclasses.functional_tensor import FunctionalTensor
from torch.autograd import forward_ad
from torch.compiler import is_compiling, is_dynamo_compiling, is_exporting
from torch.utils import _python_dispatch
from torch.utils.module_tracker import ModuleTracker

Built = TypeVar("Built")

PLAIN = (Tensor, torch.nn.Parameter)
TRACED = (FakeTensor, FunctionalTensor)  # what torch's own tracers put in their place
PLAIN_OR_TRACED = PLAIN + TRACED

# False for autograd's batched gradients, and for tensors that torch.func has wrapped.
has_storage = torch._C._has_storage
is_lazy_zero = Tensor._is_zerotensor
untracked_view = torch.ops.aten._unsafe_view.default
below_autograd = torch._C._AutoDispatchBelowAutograd
unobserved = _python_dispatch._disable_current_modes
without_autocast = torch._C._DisableAutocast
without_torch_function = torch._C.DisableTorchFunction
any_autocast = torch._C._is_any_autocast_enabled
current_backward = torch._C._current_graph_task_id
# Of CUDA, by a device's number. A torch without CUDA lacks them.
current_device: Any = getattr(torch._C, "_cuda_getDevice", None)
current_stream: Any = getattr(torch._C, "_cuda_getCurrentRawStream", None)
stream_is_capturing: Any = getattr(torch._C, "_cuda_isCurrentStreamCapturing", None)
# Bound once, since every call asks these several times.
_dispatch_modes = torch._C._len_torch_dispatch_stack
_jit_trace = torch._C._get_tracing_state
_functorch_is_active = torch._C._are_functorch_transforms_active
_functorch = torch._C._functorch
_fp32_precision: Any = getattr(torch._C, "_get_fp32_precision_getter", None) or (
    lambda *_: "tf32" if torch._C._get_cublas_allow_tf32() else "ieee"  # in torch 2.8
)
_WORLD = getattr(getattr(torch.distributed, "distributed_c10d", None), "_world", None)
_module = torch.nn.modules.module
_hooks_of = operator.itemgetter(
    "_forward_pre_hooks", "_forward_hooks", "_backward_pre_hooks", "_backward_hooks"
)
GLOBAL_HOOKS = (
    _module._global_forward_pre_hooks,
    _module._global_forward_hooks,
    _module._global_backward_pre_hooks,
    _module._global_backward_hooks,
)


def is_traced() -> bool:
    """Whether something records or intercepts ops, to which a direct kernel call is invisible."""
    return is_dynamo_compiling() or _dispatch_modes() > 0 or _jit_trace() is not None


def is_transformed() -> bool:
    """Whether a `torch.func` transform or forward-mode differentiation is active."""
    return _functorch_is_active() or forward_ad._current_level >= 0


def is_eager() -> bool:
    """Neither traced nor transformed. Spelled out, since every call asks it several times.

    A compiler that is not Dynamo traces under a dispatch mode."""
    return not (
        is_dynamo_compiling()
        or _dispatch_modes() > 0
        or _jit_trace() is not None
        or _functorch_is_active()
        or forward_ad._current_level >= 0
    )


# Constant, so that it really runs: some releases of torch.compile take `is_exporting` for true.
@torch.compiler.assume_constant_result
def exports() -> bool:
    return is_exporting()


@torch.compiler.assume_constant_result
def _exports_onnx() -> bool:
    return is_exporting() and torch.onnx.is_in_onnx_export()


def is_jit_traced() -> bool:
    """Under `torch.jit.trace`, a size is a tensor, and one that is made an int is frozen."""
    return not is_compiling() and _jit_trace() is not None


def why_only_torch() -> str | None:
    """Why what is being recorded may hold only torch's own ops; None if it may hold ours."""
    if _exports_onnx() if is_compiling() else _jit_trace() is not None:
        return "torch.jit.trace and ONNX export record plain torch"
    return None


def is_distributed() -> bool:
    if (group := getattr(_WORLD, "_default_pg", False)) is not False:  # without three more calls
        return group is not None
    return torch.distributed.is_available() and torch.distributed.is_initialized()


def is_hooked(module: torch.nn.Module) -> bool:
    """Whether a call runs more than its class's `forward`. The hooks by which `FlopCounterMode`
    learns the modules' names are left out, so that it counts what runs without it."""
    if module._forward_pre_hooks or module._forward_hooks or "forward" in module.__dict__:
        return True
    if module._backward_pre_hooks or module._backward_hooks:
        return True
    for hooks in GLOBAL_HOOKS:
        if hooks:
            for hook in hooks.values():
                if not isinstance(getattr(hook, "__self__", None), ModuleTracker):
                    return True
    return False


def are_hooked(modules: Sequence[torch.nn.Module]) -> bool:
    """Whether any `is_hooked`, without a Python call for each."""
    states = [*map(vars, modules)]
    is_replaced = any(map(operator.contains, states, itertools.repeat("forward")))
    return is_replaced or any(map(any, map(_hooks_of, states))) or is_hooked(modules[0])


def is_replayed() -> bool:
    """Whether `capture` is recording, and nothing else. Its replays will run no Python."""
    if is_dynamo_compiling() or not _dispatch_modes() or is_transformed():
        return False
    return all(
        getattr(mode, "replays", False)
        for mode in _python_dispatch._get_current_dispatch_mode_stack()
    )


class paused:
    """Leaves the innermost torch function mode for a while, if it is of this kind. A mode costs a
    Python call even for a tensor's shape, of which our own code asks many."""

    def __init__(self, kind: type) -> None:
        self._kind = kind
        self._mode: Any = None

    def __enter__(self) -> Any:
        """Gives that mode, or None."""
        mode = torch.overrides._get_current_function_mode()
        self._mode = mode if isinstance(mode, self._kind) else None
        if self._mode is not None:
            self._mode.__exit__(None, None, None)
        return self._mode

    def __exit__(self, *_: object) -> None:
        if self._mode is not None:
            self._mode.__enter__()


def saved_tensors_hooks() -> Any:
    """The innermost pair, as a checkpoint's; or None."""
    return torch._C._autograd._top_saved_tensors_default_hooks(False)


def is_last_backward() -> bool:
    """Whether autograd is about to free what the node that is running has saved."""
    return is_eager() and not torch._C._autograd._get_current_graph_task_keep_graph()


def is_for_speed() -> bool:
    """Eager or compiled: nobody reads which ops run, as they would in an export or a transform."""
    return not (exports() or is_transformed()) if is_compiling() else is_eager()


def may_reach(size: int, bound: int) -> bool:
    """`size >= bound`, which a dynamic size is taken to be, so that no guard recompiles."""
    return (size < bound) is not True


def is_capturing(device: torch.device) -> bool:
    return device.type == "cuda" and stream_is_capturing()


def can_read(tensor: Tensor) -> bool:
    """Whether the host may look at the tensor's values."""
    if is_traced() or type(tensor) not in PLAIN or is_batched(tensor):
        return False
    return not stream_is_capturing() if tensor.is_cuda else not tensor.is_meta


def is_batched(tensor: Tensor) -> bool:
    """Whether `vmap` gives the tensor other values for each sample."""
    return _functorch_is_active() and all_samples(tensor).dim() != tensor.dim()


def all_samples(tensor: Tensor) -> Tensor:
    """The tensor under the wrappers of `torch.func`, which has an axis more for each `vmap`."""
    while _functorch.is_functorch_wrapped_tensor(tensor):
        tensor = _functorch.get_unwrapped(tensor)
    return tensor


def loads_values_later() -> bool:
    """Whether `torch.load` is reading its old format, in which the tensors' values come last."""
    return any(frame.f_code.co_name == "_legacy_load" for frame, _ in traceback.walk_stack(None))


def outside_inference(build: Callable[[], Built]) -> Built:
    """`build()`, such that what is kept while validating can serve training too."""
    if is_dynamo_compiling() or not torch.is_inference_mode_enabled() or is_compiling():
        return build()
    with torch.inference_mode(False), torch.no_grad():
        return build()


def read(tensor: Tensor) -> list[int]:
    """The values of a short integer vector, in one transfer where that is possible."""
    return [int(v) for v in tensor] if _functorch_is_active() else tensor.tolist()


def allows_tf32(like: Tensor) -> bool:
    return like.dtype is torch.float32 and _fp32_precision("cuda", "matmul") == "tf32"


def precision() -> tuple[Any, ...]:
    """The settings by which torch's ops choose between kernels whose results differ."""
    return _fp32_precision("cuda", "matmul"), torch._C._get_deterministic_algorithms()


def direct_apply(function: Any) -> Any:
    """An `autograd.Function`'s `apply`, without the preamble that serves torch.func."""
    return super(torch.autograd.Function, function).apply
