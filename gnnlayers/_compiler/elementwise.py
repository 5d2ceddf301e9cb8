"""Runs formulas on dense tensors, with no graph: one kernel for a chain of elementwise ops."""

import logging
import math
import struct
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from gnnlayers._compiler import nvrtc
from gnnlayers._compiler.codegen import is_aligned
from gnnlayers._compiler.formula import CUDA_TYPES, Formula, evaluate, in_cuda, steps

_log = logging.getLogger("gnnlayers")

MOST_ELEMENTS = 1 << 31
_BLOCK, _WIDE = 256, 4

_SOURCE = """#include "cuda/formulas.cuh"
using namespace gnnlayers;
using namespace gnnlayers::cuda;
using A = {dtype};
constexpr int V = {width};
struct Args {{ int64_t count; union {{ void* data; double number; }} at[{words}]; }};
extern "C" __global__ void elementwise(const __grid_constant__ Args args) {{
  const uint32_t first = (blockIdx.x * {block} + threadIdx.x) * V;
  if (first >= args.count) return;
  {loads}
#pragma unroll
  for (int v = 0; v < V; ++v) {{
    const uint32_t i = first + v;
    {body}
  }}
  {stores}
}}
"""


class Chain(NamedTuple):
    """A formula's input is an operand by its number, or an earlier formula by `~number`."""

    formulas: Sequence[Formula]
    dtype: torch.dtype  # that it computes in


Operand = Tensor | float  # tensors have any shapes and strides, and as many elements each


def _axes(tensor: Tensor) -> list[tuple[int, int]]:
    """The size and the stride of as few axes as have the same elements, the innermost first."""
    axes: list[tuple[int, int]] = []
    for size, stride in zip(tensor.shape[::-1], tensor.stride()[::-1], strict=True):
        if axes and stride == math.prod(axes[-1]):
            axes[-1] = axes[-1][0] * size, axes[-1][1]
        elif size > 1:
            axes.append((size, stride))
    return axes or [(1, 0)]


def _offset(tensor: Tensor, element: str) -> str:
    """It names no outermost size, so one kernel serves any number of rows."""
    terms, inner, axes = ["0"], 1, _axes(tensor)
    for place, (size, stride) in enumerate(axes, 1):
        wrapped = "" if place == len(axes) else f" % {size}u"
        terms += [f"{element} / {inner}u{wrapped} * {stride}ll"] * bool(stride)
        inner *= size
    return " + ".join(terms)


def _is_packed(tensor: Tensor, width: int) -> bool:
    (size, stride), *outer = _axes(tensor)
    return stride == 1 and is_aligned(tensor, width, [size, *[step for _, step in outer]])


def source_of(
    chain: Chain, operands: Sequence[Operand], outs: dict[int, Tensor], width: int
) -> str:
    loads, stores, values = [], [], {}
    for k, operand in enumerate(operands):
        if not isinstance(operand, Tensor):
            values[k] = f"args.at[{k}].number"
            continue
        kind = CUDA_TYPES[operand.dtype]
        start = f"static_cast<const {kind}*>(args.at[{k}].data)"
        if _is_packed(operand, width):
            address = f"{start} + {_offset(operand, 'first')}"
            loads.append(
                f"const auto in{k} = *reinterpret_cast<const Pack<{kind}, V>*>({address});"
            )
            values[k] = f"in{k}.at[v]"
        else:
            values[k] = f"{start}[{_offset(operand, 'i')}]"

    def body() -> Iterator[str]:
        for k, formula in enumerate(chain.formulas):
            lines, names = in_cuda([formula], values.__getitem__, f"s{k}_")
            values[~k] = names[formula]
            yield from lines
        yield from [f"out{k}.at[v] = {values[~k]};" for k in outs]

    for place, (k, out) in enumerate(outs.items(), len(operands)):
        pack = f"Pack<{CUDA_TYPES[out.dtype]}, V>"
        loads.append(f"{pack} out{k};")
        stores.append(f"static_cast<{pack}*>(args.at[{place}].data)[first / V] = out{k};")
    return _SOURCE.format(
        dtype=CUDA_TYPES[chain.dtype],
        width=width,
        words=len(operands) + len(outs),
        block=_BLOCK,
        loads="\n  ".join(loads),
        body="\n    ".join(body()),
        stores="\n  ".join(stores),
    )


def _word(operand: Operand) -> int:
    if isinstance(operand, Tensor):
        return operand.data_ptr()
    return struct.unpack("q", struct.pack("d", operand))[0]


def _by_torch(chain: Chain, operands: Sequence[Operand], outs: dict[int, Tensor]) -> None:
    like = next(iter(outs.values())).new_empty(0, dtype=chain.dtype)
    values: dict[int, Any] = {
        k: each.flatten().to(like.dtype, copy=True)
        if isinstance(each, Tensor)
        else like.new_full((), each)
        for k, each in enumerate(operands)
    }
    for k, formula in enumerate(chain.formulas):
        values[~k] = evaluate(steps([formula]), values.__getitem__, like)[formula]
    for k, out in outs.items():
        out.view(-1).copy_(values[~k])


def run_chain(chain: Chain, operands: Sequence[Operand], outs: dict[int, Tensor]) -> None:
    """Writes these formulas' values, by their numbers. An output is contiguous, and may be an
    operand too."""
    like = next(iter(outs.values()))
    if not like.is_cuda:
        return _by_torch(chain, operands, outs)
    width = _WIDE if all(_is_packed(out, _WIDE) for out in outs.values()) else 1
    words = [like.numel(), *map(_word, operands), *map(_word, outs.values())]
    grid = -(-like.numel() // (width * _BLOCK)), 1
    try:
        source = source_of(chain, operands, outs, width)
        nvrtc.launch(source, "elementwise", like.get_device(), grid, _BLOCK, words)
    except nvrtc.CompileError as error:
        _log.info("elementwise ops run one by one, since their kernel is not to be had: %s", error)
        _by_torch(chain, operands, outs)
