"""One real step under observation, which every record is then held to."""

import contextlib
import pickle
import random
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.optim.lr_scheduler import LRScheduler

from gnnlayers._capture import dispatch, hosts
from gnnlayers._capture.arguments import SCALARS, Arguments, Edits
from gnnlayers._capture.hosts import HostCall, HostReads
from gnnlayers._capture.padded import Twin, are_equal
from gnnlayers._capture.plain import PlainTrace, Snapshot
from gnnlayers._capture.refusal import Mismatch, Refusal
from gnnlayers._capture.watch import Watch


@dataclass
class Pause:
    """A call on the host: the gradients that it met, and what it left."""

    call: HostCall
    grads: list[Tensor | None]
    state: Snapshot
    grads_after: list[Tensor | None]


def copies(tensors: Any) -> list[Tensor | None]:
    return [None if tensor is None else tensor.detach().clone() for tensor in tensors]


def _call_step(step: Callable[..., Any], args: Any, kwargs: Any) -> Any:
    """A user's line is looked for up to this frame."""
    torch.clear_autocast_cache()  # whose casts a trace would miss
    try:
        return step(*args, **kwargs)
    finally:
        torch.clear_autocast_cache()


def _python_draws() -> Any:
    return random.getstate(), pickle.dumps(np.random.get_state())


class Trial:
    def __init__(
        self, step: Callable[..., Any], arguments: Arguments, watch: Watch, device: torch.device
    ) -> None:
        self.step, self.arguments, self.watch, self.device = step, arguments, watch, device
        known = [*watch.tensors, *hosts.parameters_of(watch.hosts)]
        self.parameters = [*{id(t): t for t in known if t.is_leaf and t.requires_grad}.values()]
        self.entry_grads = copies(self.grads())
        self.entry_modes = [module.training for module in watch.modules]
        self.edits = Edits(arguments)
        self.pauses: list[Pause] = []
        self.refusal: Refusal | None = None

    def grads(self) -> list[Tensor | None]:
        return [parameter.grad for parameter in self.parameters]

    def set_modes(self, modes: list[bool]) -> None:
        for module, training in zip(self.watch.modules, modes, strict=True):
            if module.training != training:
                module.training = training

    def run(self, copied: list[Tensor]) -> Any:
        """The step itself. `copied` are the arguments of which a record has its own copies."""
        self.trace = PlainTrace(self.device, [*copied, *self.grads()])
        draws, arguments = _python_draws(), self.arguments
        with (
            hosts.intercepted(self.watch.hosts, self._pause, self._stranger),
            HostReads(),
            self.trace,
        ):
            self.result = _call_step(self.step, arguments.args, arguments.kwargs)

        # A replay can repeat `train()` and `eval()`, but no other change.
        self.exit_modes = [module.training for module in self.watch.modules]
        self.set_modes(self.entry_modes)
        change = self.watch.change()
        self.set_modes(self.exit_modes)
        if change is not None:
            self.refusal = self.refusal or Mismatch(f"changes {change}, which a replay would not")
        if draws != _python_draws():
            self.refusal = self.refusal or Mismatch("draws random numbers in Python")
        if self.trace.finds_generator_set():
            self.refusal = Refusal("seeds or rewinds torch's generator, as a checkpoint does")
        schedules = any(isinstance(pause.call.args[0], LRScheduler) for pause in self.pauses)
        if schedules and self.watch.names & {"param_groups", "_last_lr", "last_epoch"}:
            self.refusal = Refusal("both steps a scheduler and reads what that sets")
        for label in self.watch.stateful[:1]:
            self.refusal = Refusal(f"can reach {label}, which moves on with each use")
        return self.result

    def _stranger(self) -> None:
        self.refusal = Refusal("steps an optimizer that was not passed to capture")

    def _pause(self, call: HostCall) -> Any:
        known = [*self.watch.hosts]
        for value in [*call.args[2:], *call.keywords.values()]:
            if type(value) not in SCALARS and not any(value is host for host in known):
                self.refusal = Refusal(f"passes a {type(value).__name__} to {call.args[1]}()")
        with dispatch.unobserved():
            state, grads = hosts.state_of(known), copies(self.grads())
            self.trace.before.add(state)
            result = call()
            self.pauses.append(Pause(call, grads, Snapshot(state), copies(self.grads())))
        return result

    @contextlib.contextmanager
    def undone(self) -> Iterator[Snapshot]:
        """For more runs of the step, of which nothing remains. Gives what the real one left."""
        grads, modules = self.grads(), self.watch.modules
        after = Snapshot([*self.trace.before.tensors(), *grads])
        attributes = [dict(vars(module)) for module in modules]
        devices = [self.device] if self.device.type == "cuda" else []
        try:
            with torch.random.fork_rng(devices):
                yield Snapshot(self.trace.before.tensors())
        finally:
            # A refusal ends a run anywhere.
            for module, state in zip(modules, attributes, strict=True):
                vars(module).update(state)
            for parameter, grad in zip(self.parameters, grads, strict=True):
                parameter.requires_grad_().grad = grad
            after.restore()

    def rewind(self, buffers: list[Tensor | None]) -> None:
        """To the state before the step, with its gradients in these buffers."""
        self.trace.before.restore()
        self.set_modes(self.entry_modes)
        for parameter, buffer, grad in zip(self.parameters, buffers, self.entry_grads, strict=True):
            parameter.grad = None if buffer is None or grad is None else buffer.copy_(grad)

    def run_again(self, follower: Any, arguments: Any, on_pause: Callable[[HostCall], None]) -> Any:
        """Under a mode that follows the real run."""
        pauses = iter(self.pauses)

        def pause(call: HostCall) -> None:
            seen = next(pauses, None)
            if seen is None or (call.args, call.keywords) != (seen.call.args, seen.call.keywords):
                raise Mismatch("steps its optimizer only at times")
            on_pause(call)

        try:
            reads = HostReads(getattr(follower, "read_on_host", None))
            with hosts.intercepted(self.watch.hosts, pause, self._stranger), reads, follower:
                result = _call_step(self.step, *arguments)
        except Refusal as refusal:
            raise follower.refusal or refusal from None
        except Exception as error:
            raise follower.refusal or Refusal(f"fails when padded ({error!r})") from error
        if follower.refusal is not None:
            raise follower.refusal
        follower.finish()
        if next(pauses, None) is not None:
            raise Mismatch("steps its optimizer only at times")
        return result

    def departure(self, twins: list[Twin]) -> str | None:
        """The first op in which it differs from a recorded run, other than by the batch."""
        for call, twin in zip(self.trace.calls, twins, strict=False):
            plain = twin.plain
            if call.op is not plain.op or {*plain.moved(call.named)} - {*twin.moved}:
                return str(plain.op)
            is_lift = call.op is dispatch.aten.lift_fresh.default
            if is_lift and not are_equal(call.values[0], plain.values[0]):
                return "torch.tensor"
        return None if len(self.trace.calls) == len(twins) else "the last op"
