"""A finished record: the calls that it serves, and their replay."""

import contextlib
import functools
import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.utils import _pytree as pytree

from gnnlayers._backend import modes
from gnnlayers._capture.arguments import Arguments
from gnnlayers._capture.axes import Axis, Formula, length
from gnnlayers._capture.check import live_part
from gnnlayers._capture.inputs import Inputs
from gnnlayers._capture.lookahead import Expected
from gnnlayers._capture.optimizer import replayed
from gnnlayers._capture.padded import Twin
from gnnlayers._capture.streams import run_branched, streams_of
from gnnlayers._capture.tape import Memory, Tape
from gnnlayers._capture.watch import Watch

# Of a tensor's elements. Kernels on larger ones fill a GPU, so branches would only cost memory.
_MOST_BRANCHED = 1 << 23


class Padded(NamedTuple):
    """A tensor among the results."""

    number: int  # among the tape's results
    shape: list[Axis]
    requires_grad: bool


class Outputs(NamedTuple):
    """What a step hands back."""

    tree: Any  # of its result, and of its assignments as `Edits` finds them
    leaves: list[Any]  # each a `Padded`, a `Formula` or a constant
    input_grads: dict[int, Padded]  # by the number of the argument that wants one


@contextlib.contextmanager
def as_recorded() -> Iterator[None]:
    """A tape already has the casts of autocast and the ops of autograd."""
    with torch.inference_mode(False), torch.no_grad(), modes.without_autocast():
        yield


class _NoBackward(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, out: Tensor, anchor: Tensor) -> Tensor:
        ctx.mark_dirty(out)
        return out

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> None:
        raise RuntimeError("a captured step's result has no history: call backward inside the step")


_ANCHOR = torch.empty(0, requires_grad=True)


def without_history(out: Tensor) -> Tensor:
    """A result that raises if it is differentiated. A detached one would give no gradient."""
    with torch.enable_grad():
        return _NoBackward.apply(out, _ANCHOR)


class Program:
    """A tape, and what runs each of its stages: a CUDA graph, or on a CPU its calls."""

    def __init__(self, tape: Tape) -> None:
        self.tape, self.graphs = tape, list[Any]()
        self._memory = Memory(tape)
        self._results: list[Tensor] = []

    def record_graphs(self, device: torch.device, pool: Any) -> None:
        views = [view for call in self.tape.calls for view in call.results]
        is_large = any(math.prod(view.shape) > _MOST_BRANCHED for view in views)
        streams = streams_of(device)[: 1 if is_large else None]
        torch.cuda.synchronize(device)
        if is_large:
            torch.cuda.empty_cache()  # which the allocator cannot do for a graph that lacks memory
        with torch.cuda.device(device), torch.cuda.stream(streams[0]):
            for stage in self.tape.stages:
                graph = torch.cuda.CUDAGraph() if stage.calls else None
                if graph is not None:
                    # Other threads, as a loader's, may go on using the GPU.
                    graph.capture_begin(pool, capture_error_mode="thread_local")
                    try:
                        run_branched(stage.calls, self._memory, streams)
                    finally:
                        graph.capture_end()
                    pool = graph.pool()
                self.graphs.append(graph)
                stage.then = stage.then and replayed(stage.then, device)
        self._results = [*map(self._memory.tensor, self.tape.results)]

    @property
    def pool(self) -> Any:
        return next((graph.pool() for graph in self.graphs if graph is not None), None)

    def run(self, after: Callable[[Any], None] = lambda stage: None) -> list[Tensor]:
        """The results are valid until the next run of any program in the pool."""
        for number, stage in enumerate(self.tape.stages):
            if not self.graphs:
                with as_recorded():
                    self._memory.run_all(stage.calls)
            elif stage.calls:
                self.graphs[number].replay()
            after(stage)
        return self._results if self.graphs else [*map(self._memory.tensor, self.tape.results)]


class Guard(NamedTuple):
    expected: Expected
    program: Program  # whose result is the number


@dataclass(eq=False)
class Record:
    key: Any
    inputs: Inputs
    watch: Watch
    guards: list[Guard]
    program: Program
    outputs: Outputs
    twins: list[Twin]  # to compare a later trace with
    parameters: list[Tensor]
    entry_grads: list[Tensor | None]  # where the tape finds the gradients that exist before it
    sets_grads: bool
    modes: list[tuple[torch.nn.Module, bool]]  # that the step's `train()` or `eval()` leaves
    replays: int = 0

    @functools.cached_property
    def written(self) -> list[Tensor]:
        tape = self.program.tape
        buffers = {buffer for call in tape.calls for buffer in call.writes} & tape.outside.keys()
        return [tape.outside[buffer] for buffer in buffers]

    def __post_init__(self) -> None:
        tape = self.program.tape
        self._frozen = [(tape.outside[b], tape.outside[b]._version) for b in tape.frozen]
        # NumPy writes without counting, and on the host a look at the values costs no sync.
        self._on_host = [(tensor, tensor.clone()) for tensor, _ in self._frozen if tensor.is_cpu]
        self._lacks_grad = [grad is None for grad in self.entry_grads]

    def edited(self) -> list[Tensor]:
        """The constants that no longer are what it has built in."""
        found = [tensor for tensor, version in self._frozen if tensor._version != version]
        return found + [tensor for tensor, then in self._on_host if not torch.equal(tensor, then)]

    def load(self, arguments: Arguments, numbers: list[int]) -> list[int] | None:
        """Gives each axis's live rows if it serves this call, and has then filled its buffers.
        `numbers` are what other records' guards have read of the call; its own replace them."""
        if not (
            (not numbers or self._sizes(arguments, numbers) is not None)
            and self.inputs.fits(arguments)
            and [p.grad is None for p in self.parameters] == self._lacks_grad
            and self.watch.holds()
            and not self.edited()
        ):
            return None
        self.inputs.fill(arguments)
        sizes: list[int] | None = self.inputs.live(arguments)
        # In turn, since a guard's calls may index by the numbers before it.
        for place, guard in enumerate(self.guards):
            numbers[place:] = [int(guard.program.run()[0])]
            if (sizes := self._sizes(arguments, numbers)) is None:
                break
        return sizes

    def _sizes(self, arguments: Arguments, numbers: list[int]) -> list[int] | None:
        sizes = self.inputs.live(arguments)
        for (expected, _), number in zip(self.guards, numbers, strict=False):
            if expected.is_new:
                sizes.append(number)
            elif number != length(expected.axis, sizes):
                return None
        return sizes if self.inputs.axes.allow(sizes, self.inputs.least) else None

    def replay(self, arguments: Arguments, sizes: list[int]) -> Any:
        self.replays += 1
        if self.sets_grads:
            for parameter, buffer in zip(self.parameters, self.entry_grads, strict=True):
                if buffer is not None and parameter.grad is not buffer:
                    parameter.grad = buffer.copy_(parameter.grad.detach())  # type: ignore[union-attr]
        results = self.program.run(self._after)
        torch.autograd.graph.increment_version(self.written)
        for module, training in self.modes:
            module.training = training

        for number, grad in self.outputs.input_grads.items():
            given = arguments.tensors[number]
            found = self.value(grad, results, sizes).to(given.device)
            given.grad = found if given.grad is None else given.grad + found
        leaves = [self.value(leaf, results, sizes) for leaf in self.outputs.leaves]
        result, assigned = pytree.tree_unflatten(leaves, self.outputs.tree)
        for (number, key), value in assigned.items():
            arguments.containers[number][key] = value
        return result

    def _after(self, stage: Any) -> None:
        if self.sets_grads:
            for parameter, grad in zip(self.parameters, stage.grads, strict=True):
                if parameter.grad is not grad:
                    parameter.grad = grad
        if stage.then is not None:
            stage.then()

    def value(self, leaf: Any, results: list[Tensor], sizes: list[int]) -> Any:
        if isinstance(leaf, Formula):
            return leaf.of(length(leaf.axis, sizes))
        if not isinstance(leaf, Padded):
            return leaf
        out = live_part(results[leaf.number], leaf.shape, self.inputs.axes, sizes)
        return without_history(out) if leaf.requires_grad else out
