"""Runs a tape from the state that the plain step began in, and compares what the two leave.

All padding and all new memory is NaN meanwhile, so a leak is no small error.
"""

import itertools
import warnings
from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import Tensor

from gnnlayers._backend import modes
from gnnlayers._capture.axes import Axes, Axis
from gnnlayers._capture.dispatch import is_unwritten
from gnnlayers._capture.inputs import poison
from gnnlayers._capture.padded import Drawn
from gnnlayers._capture.refusal import Mismatch, Refusal
from gnnlayers._capture.tape import Call, Memory, Tape

# Of a tensor's norm. Sums in another order flip the odd ReLU or maximum, which gradients show.
_TOLERANCE = {torch.float64: 1e-6, torch.float32: 1e-2, torch.float16: 0.1, torch.bfloat16: 0.25}


def tolerance_of(tape: Tape) -> float:
    used = {view.dtype for call in tape.calls for view in call.results}
    if torch.float32 in used and "tf32" in modes.precision():
        used.add(torch.float16)  # whose digits TF32 has
    return max([_TOLERANCE.get(dtype, 0) for dtype in used], default=0)


def live_part(tensor: Tensor, shape: Sequence[Axis], axes: Axes, sizes: Sequence[int]) -> Tensor:
    """A copy without the padding."""
    is_copy = False
    for dim, axis in enumerate(shape):
        if axis:
            pieces = [tensor.narrow(dim, *piece) for piece in axes.pieces(axis, sizes)]
            is_copy = is_copy or len(pieces) > 1
            tensor = torch.cat(pieces, dim) if len(pieces) > 1 else pieces[0]
    return tensor if is_copy else tensor.clone()


def _slices(axis: Axis, axes: Axes) -> Iterator[tuple[slice, slice]]:
    """Each run of live rows, padded and plain."""
    plain = 0
    for start, rows in axes.pieces(axis, axes.sizes):
        yield slice(start, start + rows), slice(plain, plain := plain + rows)
    if not axis:
        yield slice(None), slice(None)


def _run_without_sync(call: Call, memory: Memory) -> None:
    """A sync while a graph is recorded would leave torch's generator unusable."""
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        before = torch.cuda.get_sync_debug_mode()
        torch.cuda.set_sync_debug_mode("warn")
        try:
            memory.run(call)
        finally:
            torch.cuda.set_sync_debug_mode(before)
    if any("called a synchronizing" in str(warning.message) for warning in caught):
        raise Refusal(f"waits for the GPU in {call.op}")


def run_checked(calls: list[Call], memory: Memory, axes: Axes, device: torch.device) -> None:
    """With the plain run's random numbers, which padding would shift."""
    for call in calls:
        if isinstance(drawn := call.op, Drawn):
            out = memory.tensor(call.named["self"])
            for places in itertools.product(*[_slices(axis, axes) for axis in drawn.axes]):
                own, plain = (
                    out[tuple(p[0] for p in places)],
                    drawn.values[tuple(p[1] for p in places)],
                )
                own.copy_(torch.where(own != own, own, plain.to(own.device)))
        else:
            _run_without_sync(call, memory) if device.type == "cuda" else memory.run(call)
            if is_unwritten(call.op):
                poison(memory.tensor(call.results[0]))
        memory.release(memory.last_uses(call))


def compare(what: str, found: Sequence[Any], expected: Sequence[Any], tolerance: float) -> None:
    pairs = list(zip(found, expected, strict=True))
    differs = Mismatch(f"gives other {what} when it is padded or replayed")
    errors, norms = [], []
    for own, plain in pairs:
        if not isinstance(own, Tensor) or not isinstance(plain, Tensor):
            if isinstance(own, Tensor) or isinstance(plain, Tensor) or own != plain:
                raise differs
        elif (own.shape, own.dtype, own.device) != (plain.shape, plain.dtype, plain.device):
            raise differs
        elif plain.is_floating_point():
            # An overflow, as under a gradient scaler's first scales, says nothing of the padding.
            finite, plain = plain.isfinite(), plain.detach().double()
            errors.append(torch.where(finite, own - plain, 0).norm())
            norms.append(torch.where(finite, plain, 0).norm())
        elif not _mostly_equal(own, plain, tolerance):
            raise differs
    if errors:
        # The gradient of a bias before a norm is nothing but rounding, so the others set a floor.
        error, norm = (
            torch.stack([t.to(errors[0].device) for t in each]) for each in (errors, norms)
        )
        if not (error <= tolerance * (norm + 0.03 * norm.max())).all():
            raise differs


def _mostly_equal(own: Tensor, plain: Tensor, tolerance: float) -> bool:
    """Rounding may change a prediction, and so a count of right ones."""
    if own.numel() == 1 and own.dtype != torch.bool:
        return bool((own - plain).abs() <= tolerance * plain.abs())
    return bool((own != plain).sum() <= tolerance * plain.numel())
