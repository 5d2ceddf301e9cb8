from hypothesis import given
from hypothesis import strategies as st

from gnnlayers._capture.streams import plan
from gnnlayers._capture.tape import Call, View

BUFFERS = st.sets(st.integers(0, 7), max_size=3)


def call_on(reads, writes):
    views = [View(buffer, 0, (), (), None) for buffer in reads | writes]
    return Call(None, {"tensors": views}, [], writes)


@given(st.lists(st.builds(call_on, BUFFERS, BUFFERS), max_size=30), st.integers(1, 4))
def test_calls_that_conflict_keep_their_order(calls, streams):
    slots, last, before = plan(calls, streams), {}, {}
    for place, call in enumerate(calls):
        stream, waits, _ = slots[call]
        direct = [*waits, *([last[stream]] if stream in last else [])]
        before[call], last[stream] = set(direct).union(*map(before.get, direct)), call
        for other in calls[:place]:
            if other.writes & call.reads or other.reads & call.writes:
                assert other in before[call]


def test_calls_that_share_nothing_wait_for_nothing():
    slots = plan([call_on({0}, {buffer}) for buffer in (1, 2, 3)], 3).values()
    assert [(slot.stream, slot.waits) for slot in slots] == [(0, []), (1, []), (2, [])]
