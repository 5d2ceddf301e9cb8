"""Spreads a stage's calls over a few streams, so that its CUDA graph has branches.

A small batch's kernels leave most of a GPU idle. So a weight's gradient, which nothing waits for,
can run beside the rest of the backward pass.
"""

import functools
from collections.abc import Iterable
from typing import NamedTuple

import torch

from gnnlayers._capture.tape import Call, Memory

# Each costs a workspace of cuBLAS, and memory that the others cannot reuse.
STREAMS = 4


@functools.cache
def streams_of(device: torch.device) -> list[torch.cuda.Stream]:
    return [torch.cuda.Stream(device) for _ in range(STREAMS)]


class Slot(NamedTuple):
    """Where a call runs."""

    stream: int
    waits: list[Call]
    clock: tuple[int, ...]  # how many calls of each stream are done when it is, itself included


def _follows(clock: Iterable[int], slot: Slot) -> bool:
    return [*clock][slot.stream] >= slot.clock[slot.stream]


def plan(calls: list[Call], count: int) -> dict[Call, Slot]:
    slots: dict[Call, Slot] = {}
    writer: dict[int, Call] = {}
    readers: dict[int, list[Call]] = {}
    clocks, last_used = [(0,) * count] * count, [-1] * count
    for place, call in enumerate(calls):
        needs = [writer[buffer] for buffer in call.reads if buffer in writer]
        needs += [reader for buffer in call.writes for reader in readers.get(buffer, ())]
        known = [
            max(each) for each in zip((0,) * count, *[slots[n].clock for n in needs], strict=True)
        ]
        # Behind a call that it has to wait for anyway, or else on the stream that rests longest.
        free = [s for s in range(count) if 0 < clocks[s][s] <= known[s]]
        stream = max(free, key=last_used.__getitem__) if free else last_used.index(min(last_used))
        waits = [need for need in dict.fromkeys(needs) if not _follows(clocks[stream], slots[need])]
        clock = [*map(max, clocks[stream], known)]
        clock[stream] += 1
        slots[call] = Slot(stream, waits, tuple(clock))
        clocks[stream], last_used[stream] = tuple(clock), place
        for buffer in call.reads:
            readers.setdefault(buffer, []).append(call)
        for buffer in call.writes | call.makes:
            writer[buffer], readers[buffer] = call, []
    return slots


def run_branched(calls: list[Call], memory: Memory, streams: list[torch.cuda.Stream]) -> None:
    """While the first stream is being captured."""
    main, *others = streams
    for stream in others:
        stream.wait_stream(main)
    try:
        ended = _run_planned(plan(calls, len(streams)), memory, streams)
    finally:
        for stream in others:
            main.wait_stream(stream)
    memory.release(ended)


def _run_planned(
    slots: dict[Call, Slot], memory: Memory, streams: list[torch.cuda.Stream]
) -> list[int]:
    """Gives the buffers that may be freed only when all streams are done."""
    awaited = {need for slot in slots.values() for need in slot.waits}
    events, users = dict[Call, torch.cuda.Event](), dict[int, list[Slot]]()
    owner: dict[int, int] = {}
    ended: list[int] = []
    for call, slot in slots.items():
        with torch.cuda.stream(stream := streams[slot.stream]):
            for need in slot.waits:
                stream.wait_event(events[need])
            memory.run(call)
            if call in awaited:
                events[call] = stream.record_event()
        owner |= dict.fromkeys(call.makes, slot.stream)
        for buffer in call.reads:
            users.setdefault(buffer, []).append(slot)
        # Torch gives freed memory to the stream that allocated it, whatever the others are doing.
        ended += memory.last_uses(call)
        for buffer in [buffer for buffer in ended if owner.get(buffer) == slot.stream]:
            if all(_follows(slot.clock, user) for user in users.get(buffer, ())):
                ended.remove(buffer)
                memory.release([buffer])
    return ended
