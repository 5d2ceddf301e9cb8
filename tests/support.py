"""Inputs and comparisons that the tests share."""

import contextlib
import gc
import io
import itertools
import subprocess
import sys
import textwrap
import warnings
from importlib import metadata
from unittest import mock

import pytest
import torch

import gnnlayers
from gnnlayers._backend.modules import module_for

from terms import terms_of, tracking

# Any other op of ours builds or checks a graph, a new one too.
COMPUTING = {"spmm", "sddmm", "segment_matmul", "edge_softmax", "rspmm", "attention", "layer_norm"}
COMPUTING |= {"rgcn_with_root_weight", "graph_norm"}

DEVICES = ["cpu", "cuda"] if torch.cuda.is_available() else ["cpu"]

needs_cuda = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
needs_nvrtc = pytest.mark.skipif(
    not any(each.name.startswith("nvidia-cuda-nvrtc") for each in metadata.distributions()),
    reason="needs NVRTC",
)

# Of an element, relative to the absolute sum of its terms: a few roundings in that type.
TOLERANCE = {torch.float16: 3e-3, torch.bfloat16: 2e-2, torch.float32: 1e-5, torch.float64: 1e-12}


def assert_near(actual, expected, dtype=None, slack=1):
    """Holds each element to its own terms, which are known if `expected` was computed under
    `tracking()`. In a long sum they overstate the error, so the largest element bounds it too."""
    dtype = dtype or actual.dtype
    assert actual.shape == expected.shape
    if expected.numel() == 0:
        return
    terms, expected = terms_of(expected).double(), expected.detach().double()
    if dtype == torch.float64:
        terms = 1e4 * terms  # it has the digits to do without tracking
    subnormal = 4 * torch.finfo(dtype).smallest_normal  # whose roundings are all of one size
    scale = (terms + subnormal).minimum(expected.abs().max())
    error, bound = (actual.detach().double() - expected).abs(), TOLERANCE[dtype] * slack * scale
    if not (error <= bound).all():
        worst = torch.unravel_index(
            (error / bound).nan_to_num(torch.inf).where(~(error <= bound), 0).argmax(), error.shape
        )
        raise AssertionError(
            f"element {[int(i) for i in worst]} is {actual[worst].item()}, and not within "
            f"{bound[worst].item():.3g} of {expected[worst].item()}"
        )


def assert_identical(actual, expected):
    torch.testing.assert_close(actual, expected, rtol=0, atol=0)


def tracked(function, *args, **keywords):
    """The call's results, with their terms known. Our ops run their plain-torch references."""
    with reference_route(), tracking():
        return function(*args, **keywords)


def poison(device):
    """Leaves NaN in the memory that the next allocations will get."""
    sizes = [4**i for i in range(2, 10) for _ in range(3)]
    del [torch.full((size,), torch.nan, device=device) for size in sizes][:]


def leaf(*shape, device, dtype=torch.float32):
    return torch.randn(shape).to(device, dtype).requires_grad_()


def assert_matches_formula(function, formula, *inputs, slacks=None):
    """Compares values and all gradients with those of `formula` in float64.

    `slacks` has a factor for the tolerance of each input's gradient.
    """
    poison(inputs[0].device)
    actual = function(*inputs)
    assert actual.dtype == inputs[0].dtype
    upstream = torch.randn(actual.shape).to(actual)
    poison(actual.device)
    grads = torch.autograd.grad(actual, inputs, upstream)

    exact = [value.detach().double().requires_grad_() for value in inputs]
    with tracking():
        expected = formula(*exact)
        wanted = torch.autograd.grad(expected, exact, upstream.double(), materialize_grads=True)
    assert_near(actual, expected)
    for grad, right, slack in zip(grads, wanted, slacks or [1] * len(inputs), strict=True):
        assert_near(grad, right, actual.dtype, slack)


def assert_differentiable_twice(function, *inputs):
    assert torch.autograd.gradcheck(function, inputs, fast_mode=True)
    assert torch.autograd.gradgradcheck(function, inputs, fast_mode=True)


def on_grid(*shape, device, dtype=torch.float32):
    """Leaves whose sums, products and quotients are exact, and so tie alike, in every type."""
    values = torch.tensor([-4, -2, -1, -0.5, 0.25, 0.5, 1, 2])
    return values[torch.randint(8, shape)].to(device, dtype).requires_grad_()


def reduce_rows(terms, reducer, split_ties=True):
    """One group's reduction, by its definition."""
    if reducer in ("sum", "mean"):
        return terms.sum(0) / (max(len(terms), 1) if reducer == "mean" else 1)
    if len(terms) == 0:
        return terms.sum(0)
    extreme = terms.amin(0) if reducer == "min" else terms.amax(0)
    if split_ties:
        return extreme
    return extreme.detach() + ((terms - terms.detach()) * (terms == extreme)).sum(0)


def reduce_groups(terms, index, groups, reducer, **options):
    return torch.stack([reduce_rows(terms[index == g], reducer, **options) for g in range(groups)])


def peak_bytes(function, device):
    """The most memory that `function` adds at any time, inside ops too. Nothing traces it."""
    if device == "cuda":
        counts = "requested_bytes.all.current", "requested_bytes.all.peak"
        # Autograd's own thread could still hold the first call's tensors when the count begins.
        with torch.autograd.set_multithreading_enabled(False):
            function()  # cuBLAS then has its workspace
            torch.cuda.reset_peak_memory_stats()
            before = torch.cuda.memory_stats()[counts[0]]
            function()
        return torch.cuda.memory_stats()[counts[1]] - before
    function()  # the graph is then sorted
    with torch.autograd.profiler.profile(profile_memory=True, use_kineto=True) as profile:
        function()
    events = [event for event in profile.kineto_results.events() if event.name() == "[memory]"]
    events.sort(key=lambda event: event.start_ns())
    return max(itertools.accumulate(event.nbytes() for event in events))


def graph_building_ops(function, *args):
    """Those of our ops that sort or check edges, in what `torch.compile` makes of the call."""
    names = set()

    def backend(module, _):
        names.update(
            str(node.target).split(".")[1]
            for node in module.graph.nodes
            if str(node.target).startswith("gnnlayers.")
        )
        return module

    torch.compile(function, backend=backend, fullgraph=True)(*args)
    assert names
    return names - COMPUTING


def ptr_of(sizes):
    return torch.tensor([0, *sizes]).cumsum(0)


def awkward_graph(device, sources=40, targets=40, relations=5, hub=600):
    """Directed edges with duplicates, loops, a hub at each end, two isolated last nodes, and no
    edge of relation 1."""
    count = 3 * targets + 2 * hub
    source, target = torch.randint(sources - 2, (count,)), torch.randint(targets - 2, (count,))
    edge_type = torch.randint(relations, (count,))
    target[:hub], edge_type[: hub * 3 // 4], source[hub : 2 * hub] = 1, 0, 2
    edge_type[edge_type == 1] = 0
    order = torch.randperm(count)
    return torch.stack([source, target])[:, order].to(device), edge_type[order].to(device)


@contextlib.contextmanager
def reference_route():
    """Runs ops as on a device without kernels."""
    routes = sys.modules["gnnlayers._backend.primitive"]  # whose name its package gives a function
    unserved = mock.patch.object(routes, "why_unserved", return_value="a test says so")
    gnnlayers.clear_cache()
    unknown = mock.patch.object(routes, "SERVED", set())
    with unserved, unknown, gnnlayers.strict(False), warnings.catch_warnings():
        warnings.simplefilter("ignore", gnnlayers.FallbackWarning)
        yield
    gnnlayers.clear_cache()


@contextlib.contextmanager
def native_calls(*names):
    """A list that gets the name of each call of these kernels, on either device."""
    calls = []

    def counted(name, kernel):
        return lambda *args: calls.append(name) or kernel(*args)

    with contextlib.ExitStack() as stack:
        for kind in DEVICES:
            kernels = module_for(kind).Kernels
            for name in names or [name for name in vars(kernels) if not name.startswith("_")]:
                patched = counted(name, getattr(kernels, name))
                stack.enter_context(mock.patch.object(kernels, name, patched))
        yield calls


@contextlib.contextmanager
def no_syncs():
    """Torch raises at a sync of its own. It cannot see the core's, which are counted."""
    before = module_for("cuda").syncs()
    torch.cuda.set_sync_debug_mode("error")
    try:
        yield
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert module_for("cuda").syncs() == before, "the core has synced"


def cuda_graph_of(step):
    """The graph, and the results that a replay overwrites. The step first runs on a side stream."""
    torch.cuda.synchronize()
    with torch.cuda.stream(torch.cuda.Stream()):
        step()
    torch.cuda.synchronize()
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        return graph, step()


@contextlib.contextmanager
def no_collector():
    """Memory that is held in a reference cycle then stays."""
    gc.disable()
    try:
        yield
    finally:
        gc.enable()


@contextlib.contextmanager
def num_threads(count):
    before = torch.get_num_threads()
    torch.set_num_threads(count)
    try:
        yield
    finally:
        torch.set_num_threads(before)


def through_onnx(model, names, given, other, dynamo):
    """The results for the arguments `other`, of a model that was exported for `given`."""
    onnxruntime, file = pytest.importorskip("onnxruntime"), io.BytesIO()
    options = {"input_names": names, "opset_version": 18, "dynamo": dynamo, "verbose": False}
    program = torch.onnx.export(model, tuple(given), None if dynamo else file, **options)
    saved = program.model_proto.SerializeToString() if dynamo else file.getvalue()
    session = onnxruntime.InferenceSession(saved, providers=["CPUExecutionProvider"])
    feed = {i.name: other[names.index(i.name)].cpu().numpy() for i in session.get_inputs()}
    return [torch.tensor(out) for out in session.run(None, feed)]


def _has_gradient(op, name):
    constant = name.startswith("mask_") or name in ("epilogue_row_scale", "shares")
    return not constant and not op.name().endswith("_backward")


def _as_leaves(value, tracked):
    if isinstance(value, list):
        return [_as_leaves(item, tracked) for item in value]
    if not isinstance(value, torch.Tensor):
        return value
    return value.detach().requires_grad_(tracked and value.is_floating_point())


def opcheck_calls(function):
    """Runs `opcheck` on each distinct call of our registered ops that `function` makes."""
    calls = {}

    class Record(torch.utils._python_dispatch.TorchDispatchMode):
        def __torch_dispatch__(self, op, types, args=(), kwargs=None):
            if op.namespace == "gnnlayers":
                calls.setdefault((op, str([a for a in args if isinstance(a, str)])), args)
            return op(*args, **(kwargs or {}))

    with Record():
        function()
    for (op, _), arguments in calls.items():
        fresh = [
            _as_leaves(value, _has_gradient(op, parameter.name))
            for parameter, value in zip(op._schema.arguments, arguments, strict=True)
        ]
        torch.library.opcheck(op, tuple(fresh))
    return {op.name().removeprefix("gnnlayers::") for op, _ in calls}


def run_python(code, cwd, **environment):
    """What `code` prints in a new process."""
    script = cwd / "script.py"
    script.write_text(textwrap.dedent(code))
    with mock.patch.dict("os.environ", environment):
        done = subprocess.run(
            [sys.executable, script], cwd=cwd, capture_output=True, text=True, timeout=300
        )
    assert done.returncode == 0, done.stderr
    return done.stdout.strip()
