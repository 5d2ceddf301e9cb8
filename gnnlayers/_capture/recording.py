"""Makes a record of a trial: pads it, shortens it, checks it, and turns it into CUDA graphs."""

import contextlib
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor
from torch.utils import _pytree as pytree
from torch.utils.weak import WeakIdKeyDictionary

from gnnlayers._capture.arguments import LEAST_ROWS, SCALARS, Arguments, Edits
from gnnlayers._capture.check import compare, run_checked, tolerance_of
from gnnlayers._capture.dispatch import memory_of, unobserved
from gnnlayers._capture.hosts import HostCall
from gnnlayers._capture.inputs import Inputs
from gnnlayers._capture.padded import Drawn, Lowering, Probe, Twin
from gnnlayers._capture.passes import shorten
from gnnlayers._capture.plain import Snapshot
from gnnlayers._capture.recorder import Recorder
from gnnlayers._capture.refusal import Mismatch, Refusal
from gnnlayers._capture.replay import Guard, Outputs, Padded, Program, Record, as_recorded
from gnnlayers._capture.tape import Memory, Stage
from gnnlayers._capture.trial import Trial, copies


@dataclass
class Shared:
    """What the records of one step have in common."""

    # Gradients lie outside the graphs' memory, which another record's replay overwrites.
    grads: Any = field(default_factory=WeakIdKeyDictionary)
    edited: set[Any] = field(default_factory=set)  # memory that was taken for constant, and is not

    def grad_of(self, parameter: Tensor) -> Tensor:
        found = self.grads.get(parameter)
        like = parameter.shape, parameter.dtype, parameter.device
        if found is None or (found.shape, found.dtype, found.device) != like:
            with as_recorded():
                found = self.grads[parameter] = torch.empty_like(parameter)
        return found


class Recording:
    def __init__(self, trial: Trial, inputs: Inputs, shared: Shared, look_ahead: bool) -> None:
        self._trial, self._inputs, self._shared = trial, inputs, shared
        self._look_ahead = look_ahead
        pairs = zip(trial.parameters, trial.entry_grads, strict=True)
        self._entry = [None if grad is None else shared.grad_of(p) for p, grad in pairs]
        written = {*map(memory_of, trial.trace.before.tensors())}
        filled = {*map(memory_of, [*inputs.buffers.values(), inputs.counts])}
        self._changing = written | filled | shared.edited
        given = (filled | {*map(memory_of, inputs.kept.values())}) - written
        self._recorder = Recorder(trial.device, self._may_change, given)
        self._tape = self._recorder.tape
        self._expected: list[Any] = []

    def _may_change(self, tensor: Tensor) -> bool:
        return tensor.requires_grad or memory_of(tensor) in self._changing

    def make(self, key: Any, pool: Any) -> Record:
        trial, inputs, tape = self._trial, self._inputs, self._tape
        grads = copies(trial.grads())
        modes = zip(trial.watch.modules, trial.entry_modes, trial.exit_modes, strict=True)
        toggled = [(module, now) for module, then, now in modes if then != now]
        # The real step is done, so no failure from here on is a reason to end the user's run.
        try:
            with trial.undone() as after:
                outputs, twins = self._lower()
                self._probe(twins)
                with as_recorded():
                    ahead = shorten(tape, trial.device)
                    guards = [Guard(expected, Program(own)) for expected, own in ahead]
                    state = trial.parameters, self._entry, self._sets_grads(), toggled
                    record = Record(
                        key, inputs, trial.watch, guards, Program(tape), outputs, twins, *state
                    )
                    self._check(record, after, grads)
                    self._finish(record, pool)
        except Refusal:
            raise
        except Exception as error:
            raise Refusal(f"cannot be recorded ({error!r})") from error
        return record

    def _lower(self) -> tuple[Outputs, list[Twin]]:
        trial, inputs, recorder = self._trial, self._inputs, self._recorder
        trial.rewind(self._entry)
        lowering = Lowering(trial.trace.calls, inputs, recorder, self._look_ahead)
        edits = Edits(Arguments(*inputs.padded))
        with recorder:
            result = trial.run_again(lowering, inputs.padded, self._end_stage)
            self._end_stage(None)
        outputs = self._outputs(result, edits.found())

        padded = {*map(memory_of, inputs.buffers.values())}
        known = {*map(memory_of, trial.parameters), *padded}
        written = {buffer for call in self._tape.calls for buffer in call.writes}
        for buffer, tensor in self._tape.outside.items():
            if buffer in written and memory_of(tensor) in padded:
                raise Refusal("edits a tensor of its arguments in place")
            if tensor.requires_grad and memory_of(tensor) not in known and torch.is_grad_enabled():
                raise Refusal("uses a tensor that needs a gradient, and is not the model's")
        return outputs, lowering.twins

    def _end_stage(self, then: HostCall | None) -> None:
        """Moves the new gradients to where they last."""
        parameters, moved = self._trial.parameters, {}
        with unobserved(), torch.no_grad():
            for parameter in parameters:
                if (grad := parameter.grad) is not None:
                    if grad.layout != torch.strided:
                        raise Refusal("makes a sparse gradient")
                    if grad is not (buffer := self._shared.grad_of(parameter)):
                        moved[buffer] = grad
                        parameter.grad = buffer
            if moved:
                with self._recorder:
                    torch._foreach_copy_([*moved], [*moved.values()])
        stage = self._tape.stages[-1]
        stage.grads, stage.then = self._trial.grads(), then
        self._tape.stages += [] if then is None else [Stage()]

    def _sets_grads(self) -> bool:
        tape = self._tape
        buffers = {memory_of(grad) for grad in self._entry if grad is not None}
        return any(memory_of(tensor) in buffers for tensor in tape.outside.values()) or any(
            grad is not entry
            for stage in tape.stages
            for grad, entry in zip(stage.grads, self._entry, strict=True)
        )

    def _padded(self, plain: Tensor, padded: Tensor, requires_grad: bool) -> Padded:
        if padded.layout != torch.strided:
            raise Refusal("returns a sparse tensor")
        self._tape.results.append(self._recorder.view(padded))
        shape = self._inputs.axes.of_shape(plain.shape, padded.shape)
        return Padded(len(self._tape.results) - 1, shape, requires_grad)

    def _outputs(self, result: Any, assigned: dict[Any, Any]) -> Outputs:
        trial, inputs = self._trial, self._inputs
        # The plain run has assigned more if it moved a batch to the device.
        real = trial.edits.found()
        plains, tree = pytree.tree_flatten((trial.result, {key: real.get(key) for key in assigned}))
        paddeds, other = pytree.tree_flatten((result, assigned))
        self._expected = plains
        if tree != other:
            raise Mismatch("returns something else when it is padded")
        leaves: list[Any] = []
        for plain, padded in zip(plains, paddeds, strict=True):
            if isinstance(plain, Tensor) and isinstance(padded, Tensor):
                leaves.append(self._padded(plain, padded, plain.requires_grad and not trial.pauses))
            elif type(plain) in SCALARS and type(padded) in SCALARS:
                leaves.append(plain if plain == padded else inputs.axes.formula(plain, padded))
            else:
                raise Refusal(f"returns a {type(plain).__name__}; return its tensors")
        grads = {
            number: self._padded(trial.arguments.tensors[number], alias.grad, False)
            for number, alias in inputs.aliases.items()
            if number in inputs.want_grads and alias.grad is not None
        }
        return Outputs(tree, leaves, grads)

    def _probe(self, twins: list[Twin]) -> None:
        """Lets the record serve smaller batches too, as far down as the step does the same."""
        trial, inputs = self._trial, self._inputs
        for share in (0.5, 0.85) if inputs.axes.sizes else ():
            sizes = [max(int(size * share), LEAST_ROWS) for size in inputs.axes.sizes]
            trial.rewind(self._entry)
            with contextlib.suppress(Refusal):
                with as_recorded():
                    arguments = inputs.unwritten(sizes)
                trial.run_again(Probe(twins, inputs.axes, sizes), arguments, lambda _: None)
                inputs.least = sizes
                return

    def _check(self, record: Record, after: Snapshot, grads: list[Tensor | None]) -> None:
        trial, tape, axes = self._trial, self._tape, self._inputs.axes
        trial.rewind(self._entry)
        for _, program in record.guards:
            run_checked(program.tape.calls, Memory(program.tape), axes, trial.device)
        memory, tolerance = Memory(tape), tolerance_of(tape)
        for stage, pause in zip(tape.stages, [*trial.pauses, None], strict=True):
            run_checked(stage.calls, memory, axes, trial.device)
            compare("gradients", stage.grads, grads if pause is None else pause.grads, tolerance)
            if pause is not None:
                pause.state.restore()
                for buffer, grad in zip(stage.grads, pause.grads_after, strict=True):
                    if buffer is not None and grad is not None:
                        buffer.copy_(grad)
        results = [*map(memory.tensor, tape.results)]
        found = [record.value(leaf, results, [*axes.sizes]) for leaf in record.outputs.leaves]
        compare("results", found, self._expected, tolerance)
        states = after.copies.values()
        compare("buffers or weights", [now for now, _ in states], [t for _, t in states], tolerance)

    def _finish(self, record: Record, pool: Any) -> None:
        tape = self._tape
        for stage in tape.stages:
            stage.calls = [call for call in stage.calls if not isinstance(call.op, Drawn)]
        for twin in record.twins:
            if twin.plain.op is not torch.ops.aten.lift_fresh.default:
                twin.plain.values = []
        record.program = Program(tape)
        programs = [record.program, *[guard.program for guard in record.guards]]
        self._inputs.keep_only({memory_of(t) for each in programs for t in each.tape.inputs()})
        for program in programs if self._trial.device.type == "cuda" else ():
            program.record_graphs(self._trial.device, pool)
            pool = program.pool or pool
