"""Generated kernels compile with no GPU, and their cache survives what happens to a disk."""

import concurrent.futures
import copy

import pytest
import torch

import gnnlayers
from gnnlayers._compiler import codegen, interpreter, nvrtc
from gnnlayers._compiler.formula import FUNCTIONS, call, input_of, number
from gnnlayers._compiler.program import SHARED, Output, Program, to_text
from gnnlayers.graph import EDGE, RELATION, SOURCE, TARGET

from support import needs_cuda, needs_nvrtc
from tracing import Layer, arguments, results

pytestmark = needs_nvrtc

SOURCE_TEXT = 'extern "C" __global__ void nothing() {}'
ELF = b"\x7fELF"


@pytest.fixture(autouse=True)
def folder(monkeypatch, tmp_path, _traced_at_any_size):
    monkeypatch.setenv("GNNLAYERS_CACHE", str(tmp_path / "cache"))
    return tmp_path / "cache"


def kernels_of(text, operands, shape):
    kinds = tuple(codegen.Kind.of(operand, 1 << 25) for operand in operands)
    return codegen.kernels(text, kinds, tuple(shape))


@pytest.mark.parametrize(("shape", "architecture"), [((3, 20), 75), ((1, 131), 90)])
def test_every_function_role_and_type_compiles(shape, architecture, dtype):
    wide, roles = (
        torch.promote_types(dtype, torch.float32),
        (TARGET, SOURCE, RELATION, EDGE, SHARED),
    )
    operands = [torch.empty(2, *shape, dtype=dtype) for _ in roles[1:]]
    operands.append(torch.empty(1, 1, 1, dtype=torch.bool))
    formula = sum(map(input_of, range(1, 5)), input_of(0)) + number(float("inf"))
    for name, function in FUNCTIONS.items():
        arity = sum(f"{{{k}}}" in function.in_cuda for k in range(3))
        formula = call(name, formula, *[input_of(1)] * (arity - 1))
    ends = (SOURCE, "sum", dtype), (SOURCE, "max", wide), (EDGE, "", dtype), (EDGE, "inner", wide)
    text = to_text(Program(roles, tuple(Output(formula, *end) for end in ends), wide))
    (only,) = kernels_of(text, operands, shape)
    assert nvrtc.binary(only.source, architecture).startswith(ELF)


def test_a_gpu_that_nvrtc_does_not_know_gets_the_ptx_of_the_newest_that_it_does():
    assert nvrtc.target_of(86, at_most=86) == (86, False)
    assert nvrtc.target_of(90, at_most=75) == (75, True)
    newest, as_ptx = nvrtc.target_of(990, at_most=990)
    assert as_ptx
    assert f".target sm_{newest}".encode() in nvrtc.binary(SOURCE_TEXT, newest, as_ptx)


def test_a_layers_forward_and_backward_compile(monkeypatch):
    sources, run = set(), interpreter.run

    def also_compile(text, adj, operands, shape, outs):
        sources.update(each.source for each in kernels_of(text, operands, shape))
        run(text, adj, operands, shape, outs)

    monkeypatch.setattr(interpreter, "run", also_compile)
    layer = Layer(lambda s, i, j, e, _: (i + j * s.gain).tanh() * e[:, :1], "max")
    results(gnnlayers.accelerate(layer), arguments("cpu"))
    assert len(sources) == 4  # forward, the ties, and a pass for each end
    assert all(nvrtc.binary(source, 90).startswith(ELF) for source in sources)


def test_a_second_process_compiles_nothing(monkeypatch):
    first = nvrtc.binary(SOURCE_TEXT, 80)
    monkeypatch.setattr(nvrtc, "_compile", None)
    assert nvrtc.binary(SOURCE_TEXT, 80) == first


@pytest.mark.parametrize(
    "damage",
    [lambda entry: b"", lambda entry: entry[:-9], lambda entry: entry[:99] + b"?" + entry[100:]],
)
def test_a_damaged_entry_is_made_again(folder, damage):
    first = nvrtc.binary(SOURCE_TEXT, 80)
    (entry,) = folder.iterdir()
    entry.write_bytes(damage(whole := entry.read_bytes()))
    (folder / "killed.part").write_bytes(whole[:50])
    assert nvrtc.binary(SOURCE_TEXT, 80) == first
    assert entry.read_bytes() == whole


def test_a_folder_that_cannot_be_made_costs_only_time(folder):
    folder.touch()
    assert nvrtc.binary(SOURCE_TEXT, 80).startswith(ELF)


def test_eight_writers_leave_one_entry(folder):
    with concurrent.futures.ThreadPoolExecutor(8) as pool:
        assert len({*pool.map(nvrtc.binary, [SOURCE_TEXT] * 8, [80] * 8)}) == 1
    assert len([*folder.iterdir()]) == 1


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=needs_cuda)])
def test_a_failure_to_compile_changes_no_result(monkeypatch, device):
    def fail(*args):
        nvrtc.binary("no CUDA", 80)

    stock = Layer(lambda s, i, j, e, _: (i + j * s.gain).tanh() * e, ["max", "sum"]).to(device)
    monkeypatch.setattr(interpreter, "run", fail)
    monkeypatch.setattr(codegen, "run", fail)
    given = arguments(device)
    torch.testing.assert_close(
        results(gnnlayers.accelerate(copy.deepcopy(stock)), given), results(stock, given)
    )
