"""Shortens a tape. Each pass leaves its results and its effects as they are."""

import dataclasses
from collections import Counter
from collections.abc import Hashable

import torch

from gnnlayers._capture.chains import fuse_chains
from gnnlayers._capture.dispatch import aten, hashable, is_unwritten, mapped
from gnnlayers._capture.fusion import Fusion
from gnnlayers._capture.lookahead import Expected, split_off
from gnnlayers._capture.tape import Call, Memory, Tape, View
from gnnlayers.graph import work_length

# Up to so many edges, and so many for each row, a hub is what a kernel waits for.
_FEW_EDGES, _FEW_IN_ROW = 1 << 16, 8


def shorten(tape: Tape, device: torch.device) -> list[tuple[Expected, Tape]]:
    """Gives what has to be looked at before it runs."""
    _drop_unused(tape)
    _share_repeats(tape)
    _refine_work_lists(tape)
    ahead = split_off(tape)
    for own in (tape, *[own for _, own in ahead]):
        _fold_constants(own)
    _drop_unused(tape)
    Fusion(tape).run()
    _drop_unused(tape)
    fuse_chains(tape, device)
    return ahead


def _refine_work_lists(tape: Tape) -> None:
    """The launch that merges split rows costs a replay next to nothing, so it can split more."""
    resized = {}
    for call in tape.calls:
        if call.op is torch.ops.gnnlayers.build_csr.default and call.named.get("sorts"):
            (edges,), works = call.named["indices"][0].shape, call.results[: call.named["sorts"]]
            is_small = edges <= min(_FEW_EDGES, _FEW_IN_ROW * call.named["sizes"][0])
            if is_small and works[0].shape != (0,):  # a CPU has none
                call.named["fine"] = True
                for work, rows in zip(works, call.named["sizes"], strict=False):
                    length = work_length(rows, edges + (call.named.get("loops") or 0), fine=True)
                    resized[work] = dataclasses.replace(work, shape=(length,))
    tape.replace_views(lambda view: resized.get(view, view))


def _drop_unused(tape: Tape) -> None:
    needed, unused = {*tape.outside, *[view.buffer for view in tape.results]}, set()
    for call in reversed(tape.calls):
        effects = call.makes | call.writes
        if call.is_random or not effects or effects & needed:  # an assertion has none
            needed |= call.reads
        else:
            unused.add(call)
    tape.remove(unused, {})


def _fold_constants(tape: Tape) -> None:
    """Runs the calls that constants alone decide, as the sort of a full batch's edges, only now."""
    calls = tape.calls
    folded = {call for call in calls if call.sources is not None and call.makes | call.writes}
    folded -= {call for call in folded if call.writes & tape.outside.keys()}
    while True:
        changed = {
            buffer for call in calls if call not in folded for buffer in call.makes | call.writes
        }
        read: set[int] = set()
        kept = set()
        for call in calls:
            if call not in folded:
                read |= call.reads
            elif (call.reads | call.makes) & changed or call.writes & read:
                kept.add(call)
        if not kept:
            break
        folded -= kept
    memory = Memory(tape)
    for call in filter(folded.__contains__, calls):
        memory.run(call)
        tape.frozen |= call.sources or set()
    tape.remove(folded, {})
    used = tape.used()
    tape.outside |= {buffer: tensor for buffer, tensor in memory.buffers.items() if buffer in used}


def _share_repeats(tape: Tape) -> None:
    """Of equal calls, as each layer's sort of the same edges, keeps the first. A copy goes too, if
    nothing edits it or its original afterwards."""
    left = Counter(buffer for call in tape.calls for buffer in call.writes)
    repeats, renamed, found = set(), dict[int, int](), dict[Hashable, Call]()

    def current(view: View) -> Hashable:
        buffer = renamed.get(view.buffer, view.buffer)
        return buffer, left[buffer], view.offset, view.shape, view.stride, view.dtype

    for number, stage in enumerate(tape.stages):  # between two, the host edits the parameters
        for call in stage.calls:
            left.subtract(call.writes)
            is_final = call.makes and not any(left[buffer] for buffer in call.makes)
            if not is_final or call.writes or call.is_random or is_unwritten(call.op):
                continue
            if call.op is aten.clone.default and isinstance(source := call.named["self"], View):
                lasts = not left[source.buffer] and source.buffer not in tape.outside
                if lasts and source.is_like(call.results[0]):
                    renamed[call.results[0].buffer] = renamed.get(source.buffer, source.buffer)
                    repeats.add(call)
                    continue
            key = number, call.op, hashable(mapped(current, View, call.named))
            if (first := found.setdefault(key, call)) is not call:
                pairs = zip(call.results, first.results, strict=True)
                renamed |= {
                    own.buffer: other.buffer for own, other in pairs if own.buffer in call.makes
                }
                repeats.add(call)
    tape.remove(repeats, renamed)
