"""Every layer in forked workers, in threads, and over many steps."""

import ctypes
import gc
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

import gnnlayers
from gnnlayers._backend import core
from gnnlayers.graph import _cache

from layers import LAYERS, Stack, inputs, ours
from stock import assert_same, results
from support import no_collector


@pytest.mark.filterwarnings("ignore:.*fork")
def test_forked_workers_run_what_the_parent_has_run():
    model, given = Stack([ours(name, "cpu") for name in LAYERS]), inputs("cpu", 3000, 30_000)

    @torch.no_grad()
    def run(_):
        return model(*given._replace(edges=given.edges.clone()))

    expected = run(None)
    options = {"num_workers": 2, "multiprocessing_context": "fork", "timeout": 120}
    assert_same(torch.utils.data.DataLoader([0, 1], collate_fn=run, **options), [expected] * 2)


@pytest.mark.parametrize("shared", [False, True])
def test_two_threads_call_at_once(device, shared):
    model, start = Stack([ours(name, device) for name in LAYERS]), threading.Barrier(2, timeout=60)
    rounds = [[inputs(device, 300, 1000) for _ in range(1 if shared else 2)] for _ in range(4)]

    def run(thread):
        with gnnlayers.strict():
            return [(start.wait(), results(model, *given[-thread]))[1] for given in rounds]

    with ThreadPoolExecutor(2) as pool:
        found = list(pool.map(run, range(2)))
    gnnlayers.clear_cache()
    for thread in range(2):
        for actual, given in zip(found[thread], rounds, strict=True):
            assert_same(actual, results(model, *given[-thread]))


def test_a_kernel_lets_other_threads_run():
    """With a switch interval of a minute, only a released GIL lets the other thread count."""
    keys = torch.randint(2**40, (3_000_000,))
    outs = torch.empty_like(keys), torch.empty(len(keys), dtype=torch.int32)
    go, seen, inside = threading.Event(), [], [False]
    other = threading.Thread(target=lambda: (go.wait(), seen.append(inside[0])))
    kernels, interval = core.on(keys), sys.getswitchinterval()
    other.start()
    sys.setswitchinterval(60)
    try:
        go.set()
        inside[0] = True
        kernels.sort(keys, 64, *outs)
        inside[0] = False
    finally:
        sys.setswitchinterval(interval)
    other.join()
    assert seen == [True]


class MallocInfo(ctypes.Structure):
    _names = "arena ordblks smblks hblks hblkhd usmblks fsmblks uordblks fordblks keepcost"
    _fields_ = tuple((name, ctypes.c_size_t) for name in _names.split())


def allocated_bytes():
    """By glibc. Resident memory would also grow with the holes that earlier tests left."""
    if sys.platform != "linux" or not hasattr(libc := ctypes.CDLL(None), "mallinfo2"):
        return 0
    libc.mallinfo2.restype = MallocInfo
    info = libc.mallinfo2()
    return info.uordblks + info.hblkhd


def memory(device):
    """Python objects, bytes on the GPU, and bytes on the host."""
    on_gpu = torch.cuda.memory_allocated() if device == "cuda" else 0
    return len(gc.get_objects()), on_gpu, allocated_bytes()


def test_ten_thousand_steps_on_new_graphs_leave_memory_flat(device):
    models, marks = [ours(name, device, torch.float32) for name in LAYERS], []
    pool = [inputs(device, nodes, 2, torch.float32) for nodes in range(20, 31)]
    gc.collect()
    with no_collector():  # nothing may wait for the collector
        for steps in (1000, 9000):
            for step in range(steps):
                given = [part.detach().clone() for part in pool[step % len(pool)]]
                models[step % len(models)](*given).sum().backward()
            del given
            marks.append((*memory(device), len(_cache._entries)))
    objects, on_gpu, on_host, entries = (b - a for a, b in zip(*marks, strict=True))
    assert objects < 500
    assert on_gpu <= 0
    assert on_host < 2 * 2**20
    assert entries <= 0
