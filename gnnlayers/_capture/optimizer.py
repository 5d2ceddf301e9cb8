"""Replays the step of a fused or capturable optimizer too, for as long as its settings stay.

Run on the host, it takes about as long as the GPU needs for all the rest of a small step.
"""

import itertools
import operator
from typing import Any

import torch
from torch import Tensor
from torch.optim import optimizer as optimizers

from gnnlayers._capture.hosts import HostCall, parameters_of
from gnnlayers._capture.streams import streams_of

# With the same settings, in a row. A rate that changes at every step would never repay a graph.
_STEADY_STEPS = 4


def replayed(call: HostCall, device: torch.device) -> Any:
    """What stands for a call on the host, in one record."""
    host, *arguments = call.args
    is_step = isinstance(host, torch.optim.Optimizer) and arguments == ["step"]
    is_torchs = type(host).__module__.startswith("torch.")
    return _ReplayedStep(host, device) if is_step and is_torchs else call


class _ReplayedStep:
    """The record sees to it that the parameters and their gradients stay where they are."""

    def __init__(self, optimizer: Any, device: torch.device) -> None:
        self._optimizer, self._device = optimizer, device
        self._seen: list[Any] = []
        self._steady = 0
        self._graph: torch.cuda.CUDAGraph | None = None
        self._written: list[Tensor] = []

    def _objects(self) -> list[Any]:
        optimizer = self._optimizer
        groups, states = optimizer.param_groups, optimizer.state.values()
        hooks = [
            optimizer._optimizer_step_pre_hooks,
            optimizer._optimizer_step_post_hooks,
            optimizers._global_optimizer_pre_hooks,
            optimizers._global_optimizer_post_hooks,
        ]
        lists = [group["params"] for group in groups]
        found = itertools.chain(*map(dict.values, groups), *lists, *map(dict.values, states))
        return [any(hooks), vars(optimizer).get("step"), *found]

    def _can_replay(self) -> bool:
        hooked, patched, *objects = self._seen
        groups = self._optimizer.param_groups
        return (
            not hooked
            and (patched is None or hasattr(patched, "_wrapped_by_lr_sched"))
            and all(group.get("fused") or group.get("capturable") for group in groups)
            and all(each.device == self._device for each in objects if isinstance(each, Tensor))
        )

    def __call__(self) -> None:
        now = self._objects()
        if len(now) != len(self._seen) or not all(map(operator.is_, now, self._seen)):
            self._seen, self._steady, self._graph = now, 0, None
        self._steady += 1
        if self._steady == _STEADY_STEPS and self._can_replay():
            self._graph, self._written = self._record(), parameters_of([self._optimizer])
        if self._graph is None:
            self._optimizer.step()
        else:
            self._graph.replay()
            torch.autograd.graph.increment_version(self._written)

    def _record(self) -> torch.cuda.CUDAGraph:
        graph = torch.cuda.CUDAGraph()
        # A fused one keeps its counts on the GPU, and so is capturable in all but name.
        groups = [
            group for group in self._optimizer.param_groups if group.get("capturable") is False
        ]
        with torch.cuda.device(self._device), torch.cuda.stream(streams_of(self._device)[0]):
            graph.capture_begin(capture_error_mode="thread_local")
            try:
                for group in groups:
                    group["capturable"] = True
                self._optimizer.step()
            finally:
                for group in groups:
                    group["capturable"] = False
                graph.capture_end()
        return graph
