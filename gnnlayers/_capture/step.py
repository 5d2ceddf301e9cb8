"""`capture`, and the choice at each call: to replay a record, to make one, or to run plainly."""

import functools
import itertools
from collections.abc import Callable
from typing import Any, NamedTuple, ParamSpec, TypeVar

import torch
from torch import Tensor
from torch.utils import _pytree as pytree

from gnnlayers._backend import fall_back, modes, why_unserved
from gnnlayers._capture.arguments import Arguments, History
from gnnlayers._capture.dispatch import leaves, memory_of
from gnnlayers._capture.inputs import Inputs
from gnnlayers._capture.recording import Recording, Shared
from gnnlayers._capture.refusal import Mismatch, Refusal
from gnnlayers._capture.replay import Record, as_recorded
from gnnlayers._capture.trial import Trial
from gnnlayers._capture.watch import Watch

Parameters = ParamSpec("Parameters")
Result = TypeVar("Result")

_MOST_RECORDS, _MOST_HISTORIES = 12, 64
_MOST_RECORDS_AHEAD = 48  # since a number that is read ahead takes one for each of its values
_MOST_MISMATCHES = 2  # in a row
# Making a record takes as long as some 20 plain steps, so replays have to earn the next one.
_FOR_REPLAY, _FOR_PLAIN = 1 / 20, 1 / 200
_MOST_NEW_KEYS = 32  # in a row
# After so many replays of a record, and at each multiple of the last, a step is traced again.
_RETRACES = 16, 1024, 4096


class Key(NamedTuple):
    """What calls must share to share a record."""

    counts: tuple[Any, ...]
    structure: tuple[Any, ...]
    settings: tuple[Any, ...]


def _settings(device: str) -> tuple[Any, ...]:
    """Those of torch's own that decide which ops run."""
    autocast = torch.is_autocast_enabled(device) and torch.get_autocast_dtype(device)
    grad = torch.is_grad_enabled(), torch.is_inference_mode_enabled()
    return *grad, autocast, torch.get_default_dtype(), *modes.precision()


class CapturedStep:
    def __init__(
        self,
        step: Callable[..., Any],
        model: torch.nn.Module,
        optimizer: Any,
        pad: bool,
        look_ahead: bool,
    ) -> None:
        self._step, self._model, self._optimizer, self._pad = step, model, optimizer, pad
        self._look_ahead = look_ahead
        self._most_records = _MOST_RECORDS_AHEAD if look_ahead else _MOST_RECORDS
        self._records: list[Record] = []  # the latest to be used comes first
        self._histories: dict[Any, History] = {}
        self._shared = Shared()
        self._device: torch.device | None = None
        self._refusal: str | None = None
        self._credit: float = self._most_records
        self._mismatches = self._new_keys = 0

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        if self._refusal is not None or not modes.is_eager():
            return self._plain(args, kwargs)
        if not self._records:
            self._device = self._find_device(args, kwargs)
        if self._device is None or modes.is_capturing(self._device):
            return self._plain(args, kwargs)
        arguments = Arguments(args, kwargs)
        key = Key(arguments.counts, arguments.structure, _settings(self._device.type))
        numbers: list[int] = []
        for place, record in enumerate(self._records):
            if record.key == key and (sizes := record.load(arguments, numbers)) is not None:
                self._records.insert(0, self._records.pop(place))
                self._credit = min(self._credit + _FOR_REPLAY, self._most_records)
                self._new_keys = 0
                due = record.replays in _RETRACES or record.replays % _RETRACES[-1] == 0
                if due and record.replays:
                    return self._retrace(record, arguments)
                return record.replay(arguments, sizes)
        return self._miss(key, arguments)

    def _find_device(self, args: Any, kwargs: Any) -> torch.device | None:
        """None if the step is just to run."""
        own = itertools.chain(self._model.parameters(), self._model.buffers())
        first = next(itertools.chain(own, leaves(Tensor, [args, kwargs])), None)
        return first.device if first is not None and (first.is_cuda or self._pad) else None

    def _plain(self, args: Any, kwargs: Any) -> Any:
        return self._detached(self._step(*args, **kwargs))

    def _detached(self, result: Any) -> Any:
        """As a replay of a training step gives it."""
        if self._optimizer is None:
            return result
        return pytree.tree_map_only(Tensor, Tensor.detach, result)

    def _warn(self, reason: str) -> None:
        fall_back("capture", f"the step {reason}")

    def _refuse(self, reason: str) -> None:
        """For good. Under `strict()` each later call tries again, and raises again."""
        self._warn(reason)
        self._refusal = reason
        self._records.clear()

    def _history(self, key: Key, arguments: Arguments) -> History | None:
        """With this call noted; None if it is the first of its kind."""
        history = self._histories.pop(key, None)
        self._histories[key] = history or History(arguments)
        if len(self._histories) > _MOST_HISTORIES:
            del self._histories[next(iter(self._histories))]
        if history is not None:
            history.note(arguments)
            return history
        for record in self._records if all(arguments.batched) else ():
            if record.key._replace(counts=key.counts) == key and record.key in self._histories:
                self._histories[key].learn_axes(self._histories[record.key], arguments)
                return self._histories[key]
        return None

    def _miss(self, key: Key, arguments: Arguments) -> Any:
        history = self._history(key, arguments)
        self._credit += _FOR_PLAIN
        self._new_keys = self._new_keys + 1 if history is None else 0
        self._device = self._find_device(arguments.args, arguments.kwargs)

        if modes.is_distributed():
            self._refuse("is distributed, and a trace would put its processes out of step")
        elif self._device is not None and (reason := why_unserved(self._device)):
            self._refuse(f"needs the kernels, but {reason}")
        elif self._new_keys >= _MOST_NEW_KEYS:
            self._warn("has new numbers or objects among its arguments each time; pass tensors")
        elif history is not None and self._credit < 1:
            changes = filter(None, [record.watch.change() for record in self._records])
            self._warn(f"would need a new record too often, as {next(changes, 'a size')} changes")
        # A first call makes lazy weights and the optimizer's state, and shows no size varying.
        elif history is not None and history.can_record(arguments) and self._device is not None:
            return self._record(key, arguments, history, self._device)
        return self._plain(arguments.args, arguments.kwargs)

    def _trial(self, arguments: Arguments, kept: list[Tensor], device: torch.device) -> Trial:
        roots = {"model": self._model, "optimizer": self._optimizer, "a hook": modes.GLOBAL_HOOKS}
        roots["arguments"] = (*arguments.objects, *kept)
        return Trial(self._step, arguments, Watch(self._step, roots), device)

    def _record(
        self, key: Any, arguments: Arguments, history: History, device: torch.device
    ) -> Any:
        try:
            with as_recorded():
                inputs = Inputs(arguments, history, device)
        except Refusal as refusal:
            self._refuse(str(refusal))
            return self._plain(arguments.args, arguments.kwargs)
        for record in self._records:
            self._shared.edited |= {*map(memory_of, record.edited())}
        self._records = [record for record in self._records if not record.edited()]
        self._credit -= 1

        trial = self._trial(arguments, [*inputs.kept.values()], device)
        result = trial.run([arguments.tensors[number] for number in inputs.buffers])
        try:
            if trial.refusal is not None:
                raise trial.refusal
            pool = next(filter(None, [record.program.pool for record in self._records]), None)
            record = Recording(trial, inputs, self._shared, self._look_ahead).make(key, pool)
        except Refusal as refusal:
            self._mismatches += 1
            if not isinstance(refusal, Mismatch) or self._mismatches >= _MOST_MISMATCHES:
                self._refuse(str(refusal))
        else:
            self._records, self._mismatches = [record, *self._records][: self._most_records], 0
        return self._detached(result)

    def _retrace(self, record: Record, arguments: Arguments) -> Any:
        """For a variable that no watch has found."""
        record.replays += 1
        kept = record.inputs.kept
        trial = self._trial(arguments, [*kept.values()], record.inputs.counts.device)
        result = trial.run([t for number, t in enumerate(arguments.tensors) if number not in kept])
        if (op := trial.departure(record.twins)) is not None:
            self._refuse(
                f"reads something that has changed since it was recorded, as {op} shows. "
                "Its latest replays may have used the old value. Pass it as an argument"
            )
        return self._detached(result)


def capture(
    model: torch.nn.Module,
    optimizer: torch.optim.Optimizer | None = None,
    *,
    pad: bool = False,
    look_ahead: bool = False,
) -> Callable[[Callable[Parameters, Result]], Callable[Parameters, Result]]:
    """A decorator for a function that is one step of training or of scoring.

    On a GPU the step is recorded as a CUDA graph and replayed, on batches that are padded to a few
    sizes. Padding reaches no number, and results come back without it. A step that cannot be
    replayed runs as it is, after one `FallbackWarning` that names the line.

    Args:
        model: Its parameters, buffers and attributes may change between steps.
        optimizer: The one that the step calls, if any.
        pad: Pads and replays on a CPU too, where a step otherwise just runs. That is for tests.
        look_ahead: Also replays a step that takes a shape or an integer from its arguments'
            values, as `x[batch.mask]`, `unique` and `to_dense_batch` do. The host then waits for
            those numbers before each replay.

    >>> model = torch.nn.Linear(4, 1)
    >>> optimizer = torch.optim.Adam(model.parameters())
    >>> @capture(model, optimizer)
    ... def step(x):
    ...     optimizer.zero_grad()
    ...     loss = model(x).square().mean()
    ...     loss.backward()
    ...     optimizer.step()
    ...     return loss
    >>> step(torch.randn(8, 4)).shape
    torch.Size([])
    """
    if not isinstance(model, torch.nn.Module):
        raise TypeError(
            f"model must be a torch.nn.Module, got {type(model).__name__}; "
            "write @capture(model, optimizer)"
        )
    if optimizer is not None and not isinstance(optimizer, torch.optim.Optimizer):
        raise TypeError(
            f"optimizer must be a torch optimizer or None, got {type(optimizer).__name__}"
        )

    def decorate(step: Callable[Parameters, Result]) -> Callable[Parameters, Result]:
        if not callable(step):
            raise TypeError(f"capture decorates a function, got {type(step).__name__}")
        captured = CapturedStep(step, model, optimizer, pad, look_ahead)
        return functools.update_wrapper(captured, step, updated=())

    return decorate
