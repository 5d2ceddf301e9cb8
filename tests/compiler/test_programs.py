"""A program's kernel, generated or interpreted, beside its formulas in float64."""

import math

import pytest
import torch

from gnnlayers._compiler.formula import FUNCTIONS, call, input_of
from gnnlayers._compiler.primitive import EdgeProgram
from gnnlayers._compiler.program import SHARED, Output, Program, to_text
from gnnlayers.graph import EDGE, SOURCE, TARGET, as_csr

from support import poison

SPECIAL = 0, 1e-40, 1e-30, 0.5, 1, 20, 87.5, 88.5, 90, 110, 1e30, math.inf, math.nan


def kernel_and_reference(edge_index, nodes, by, outputs, operands, shape):
    adj = as_csr("edge_index", edge_index, (nodes, nodes), edge_index.device, "x")

    def made(dtype):
        ends = tuple(Output(*output, dtype) for output in outputs)
        return EdgeProgram.of(adj, operands, to_text(Program(by, ends, dtype)), shape)

    poison(edge_index.device.type)
    return [out.double() for out in made(torch.float32).kernel()], made(torch.float64).reference()


@pytest.mark.parametrize("name", FUNCTIONS)
def test_each_function_has_float32s_accuracy_over_its_range(device, name):
    sizes = torch.cat([torch.tensor(SPECIAL), torch.logspace(-8, 2, 1987), torch.rand(2000) * 4])
    arity = sum(f"{{{k}}}" in FUNCTIONS[name].in_cuda for k in range(3))
    first = torch.cat([sizes, -sizes]).view(-1, 1, 16)
    others = [torch.randn_like(first).mul(3).round(decimals=1) for _ in range(arity - 1)]
    operands = [operand.to(device) for operand in (first, *others)]
    edge_index = torch.randint(9, (2, len(first)), device=device)
    output = call(name, *map(input_of, range(arity))), EDGE, ""
    (found,), (expected,) = kernel_and_reference(
        edge_index, 9, (EDGE,) * arity, [output], operands, (1, 16)
    )
    expected = expected.float().double().where(~expected.float().isfinite(), expected)
    # A GPU's quick exponential errs as if its argument were rounded, and flushes tiny results.
    tolerance = {"rtol": 5e-7, "atol": 3e-45} if device == "cpu" else {"rtol": 2e-5, "atol": 2e-38}
    tolerance["atol"] = 2e-38 if name == "sigmoid" else tolerance["atol"]
    torch.testing.assert_close(found, expected, equal_nan=True, **tolerance)


@pytest.mark.parametrize("shape", [(1, 9), (3, 8), (2, 300)])
def test_operands_of_any_strides_on_many_edges(device, shape):
    nodes, edges, (outer, inner) = 900, 4000, shape
    edge_index = torch.randint(1, nodes - 1, (2, edges), device=device)
    operands = [
        torch.randn(inner, outer, nodes, device=device).permute(2, 1, 0),
        torch.randn(nodes, 1, inner + 3, device=device).bfloat16()[..., 1:-2],
        torch.rand(edges, outer, 1, device=device) < 0.5,
        torch.randn(1, outer, inner, device=device).half(),
    ]
    a, b, mask, gain = map(input_of, range(4))
    value = call("where", mask, a * b, a - gain) * (a - gain)
    ends = (SOURCE, "sum"), (TARGET, "min"), (TARGET, "max"), (EDGE, ""), (EDGE, "inner")
    outputs, by = [(value, *end) for end in ends], (SOURCE, TARGET, EDGE, SHARED)
    found, expected = kernel_and_reference(edge_index, nodes, by, outputs, operands, shape)
    torch.testing.assert_close(found, expected, rtol=1e-5, atol=1e-4)


def test_no_edges(device):
    edge_index, x = torch.zeros(2, 0, dtype=torch.long, device=device), torch.randn(3, 1, 12)
    outputs = [(input_of(0) * input_of(1), *end) for end in ((TARGET, "max"), (EDGE, ""))]
    operands = [x.to(device), x[:0].to(device)]
    found, _ = kernel_and_reference(edge_index, 3, (SOURCE, EDGE), outputs, operands, (1, 12))
    assert [out.tolist() for out in found] == [torch.zeros_like(x).tolist(), []]
