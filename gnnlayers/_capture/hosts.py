"""The calls that stay on the host: an optimizer's, a scheduler's and a gradient scaler's.

A replay makes them as the step would, between its parts. So every optimizer works, with its own
numbers and its own state dict, and whatever is done to its settings takes effect.
"""

import contextlib
import functools
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.optim.optimizer import register_optimizer_step_pre_hook
from torch.overrides import TorchFunctionMode

HostCall = functools.partial[Any]

_READS = Tensor.tolist, Tensor.numpy, Tensor.__array__, Tensor.__repr__, Tensor.__format__


def _call(host: Any, name: str, *args: Any, **kwargs: Any) -> Any:
    return getattr(host, name)(*args, **kwargs)


def parameters_of(hosts: Sequence[Any]) -> list[Tensor]:
    optimizers = [host for host in hosts if isinstance(host, torch.optim.Optimizer)]
    return [p for each in optimizers for group in each.param_groups for p in group["params"]]


def state_of(hosts: Sequence[Any]) -> list[Tensor]:
    """What their calls change, of all that a step may read."""
    own = [value for host in hosts for value in vars(host).values() if isinstance(value, Tensor)]
    return own + parameters_of(hosts)


@contextlib.contextmanager
def intercepted(
    hosts: Sequence[Any], on_call: Callable[[HostCall], Any], on_stranger: Callable[[], None]
) -> Iterator[None]:
    """Hands their calls to `on_call`, during which they work as usual. `on_stranger` hears of any
    other optimizer's step."""
    depth = 0

    def replacement(host: Any, name: str, method: Any) -> Any:
        @functools.wraps(method)
        def call(*args: Any, **kwargs: Any) -> Any:
            nonlocal depth
            if depth:
                return method(*args, **kwargs)
            depth += 1
            try:
                return on_call(functools.partial(_call, host, name, *args, **kwargs))
            finally:
                depth -= 1

        return call

    with contextlib.ExitStack() as stack:
        hook = register_optimizer_step_pre_hook(lambda *_: None if depth else on_stranger())
        stack.callback(hook.remove)
        for host in hosts:
            is_scaler = isinstance(host, torch.amp.GradScaler)
            for name in ("step", "unscale_", "update") if is_scaler else ("step",):
                if name in (state := vars(host)):
                    stack.callback(state.__setitem__, name, state[name])
                else:
                    stack.callback(state.pop, name)
                state[name] = replacement(host, name, getattr(host, name))
        yield


class HostReads(TorchFunctionMode):
    """Tells of the ways to a CPU tensor's values that are no ops."""

    def __init__(self, on_read: Callable[[Any, Tensor], None] | None = None) -> None:
        super().__init__()
        self._on_read = on_read

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if self._on_read is not None and any(func is read for read in _READS):
            self._on_read(func, args[0])
        return func(*args, **kwargs or {})
