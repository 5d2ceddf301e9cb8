"""Calls the kernels on tensors. Each tuple mirrors a struct in csrc/common, field for field.

Callers pass checked arguments and the outputs. Index tensors are contiguous int32.
"""

import functools
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from gnnlayers._backend import modes
from gnnlayers._backend.modules import module_for, why_unserved

FLOATS = (torch.float16, torch.bfloat16, torch.float32, torch.float64)
COMBINES = ("copy", "add", "sub", "mul", "div")
REDUCERS = ("sum", "min", "max", "moments")
# Rows, edges and groups are counted in int32, with room for the work list's extra items.
MOST_ROWS = 2**31 - 2**24

_HUGE_BYTES = 4 << 20


class Grouping(NamedTuple):
    """Positions sorted by group: group g owns `order[offsets[g]:offsets[g + 1]]`."""

    order: Tensor
    offsets: Tensor
    work: Tensor  # the CUDA work list; empty elsewhere


class Read(NamedTuple):
    """Rows of `data`, picked by `index` or else taken in turn."""

    data: Tensor
    rows: Tensor | None = None


class Terms(NamedTuple):
    """`weight * combine(lhs, rhs)`. Operands are [rows, outer, inner], the weight [rows, outer]."""

    combine: str
    lhs: Read
    rhs: Read | None = None
    weight: Read | None = None


class Product(NamedTuple):
    """One typed matmul, or its weight gradient. `weight` is [[types, [heads,]] k, n]."""

    x: Read
    y: Read
    weight: Tensor
    bias: Tensor | None


def accumulator(dtype: torch.dtype) -> torch.dtype:
    return torch.float64 if dtype == torch.float64 else torch.float32


def empty(like: Tensor, *shape: int, dtype: torch.dtype | None = None) -> Tensor:
    """An output on the device of `like`."""
    out = like.new_empty(shape, dtype=dtype)
    if out.is_cpu and modes.is_plain(out) and not modes.is_traced() and out.nbytes >= _HUGE_BYTES:
        module_for("cpu").prefer_huge_pages(out.data_ptr(), out.nbytes)
    return out


def work_items(device: torch.device, groups: int, positions: int) -> int:
    if device.type != "cuda":
        return 0
    chunk = module_for("cuda").CHUNK
    return groups + 2 * ((positions + chunk - 1) // chunk)


def checksum(tensor: Tensor) -> int | None:
    """A digest of a CPU tensor's values; None without the CPU module."""
    if why_unserved(tensor.device):
        return None
    dense = tensor.contiguous()
    return module_for("cpu").checksum(dense.data_ptr(), dense.nbytes, torch.get_num_threads())


def _call(name: str, device: torch.device, arguments: tuple[Any, ...]) -> None:
    kernel = getattr(module_for(device.type), name)
    allocate = functools.partial(torch.empty, dtype=torch.uint8, device=device)
    if device.type == "cpu":
        kernel((0, 0, torch.get_num_threads(), allocate), arguments)
    elif device.index == torch.cuda.current_device():
        kernel((device.index, modes.current_stream(device), 0, allocate), arguments)
    else:
        with torch.cuda.device(device):
            _call(name, device, arguments)


def _address(tensor: Tensor | None) -> int:
    return 0 if tensor is None else tensor.data_ptr()


def _check_size(*counts: int) -> None:
    if max(counts) > MOST_ROWS:
        raise ValueError(f"gnnlayers takes at most {MOST_ROWS} rows or edges, got {max(counts)}")


def sort(keys: Tensor, bits: int, sorted_keys: Tensor, order: Tensor) -> None:
    _check_size(keys.numel())
    keys = keys.contiguous()
    head = keys.data_ptr(), keys.dtype == torch.int64, bits, keys.numel()
    _call("sort", keys.device, (*head, sorted_keys.data_ptr(), order.data_ptr()))


def _grouping(grouping: Grouping) -> tuple[int, ...]:
    order, offsets, work = grouping
    return offsets.data_ptr(), work.data_ptr(), offsets.numel() - 1, order.numel()


def segment(sorted_keys: Tensor, grouping: Grouping) -> None:
    _check_size(grouping.offsets.numel() + sorted_keys.numel() // 128)
    _call("segment", sorted_keys.device, (sorted_keys.data_ptr(), _grouping(grouping)))


class _Operands(list[Tensor]):
    """Describes operands to a kernel, and keeps the copies that it makes alive until the launch."""

    def operand(self, read: Read | None) -> tuple[int, ...]:
        if read is None:
            return ()
        data = read.data
        _check_size(*data.shape)
        if data.dim() == 3 and data.stride(2) > 1:
            self.append(data := data.contiguous())
        strides = (*data.stride(), 0, 0)[:3]
        # A tensor without elements has no address, but null means absent.
        return data.data_ptr() or 16, _address(read.rows), data.shape[0], *strides

    def message(self, terms: Terms) -> tuple[Any, ...]:
        return COMBINES.index(terms.combine), *map(self.operand, terms[1:])

    def edge_terms(
        self, terms: Terms, gate: tuple[Terms, Read] | None, mask: Read | None
    ) -> tuple[Any, ...]:
        lhs = terms.lhs.data
        gated = () if gate is None else (self.message(gate[0]), self.operand(gate[1]))
        dtype = FLOATS.index(lhs.dtype)
        return dtype, *lhs.shape[1:], self.message(terms), gated, self.operand(mask)

    def rows(self, read: Read) -> tuple[int, ...]:
        data = read.data
        rows, columns = data.shape
        _check_size(rows, columns)
        if columns > 1 and data.stride(1) != 1:
            self.append(data := data.contiguous())
        return data.data_ptr(), _address(read.rows), rows, data.stride(0)

    def weight(self, weight: Tensor, bias: Tensor | None) -> tuple[int, ...]:
        if 1 not in weight.stride()[-2:]:
            self.append(weight := weight.clone(memory_format=torch.contiguous_format))
        if bias is not None:
            self.append(bias := bias.contiguous())
        *lead, k_stride, n_stride = weight.stride()
        heads = weight.shape[1] if len(lead) == 2 else 1
        strides = *(*lead, 0, 0)[:2], k_stride, n_stride
        return weight.data_ptr(), *strides, _address(bias), heads, *weight.shape[-2:]


def reduce(
    terms: Terms,
    reducer: str,
    grouping: Grouping,
    outs: Sequence[Tensor],
    *,
    gate: tuple[Terms, Read] | None = None,
    mask: Read | None = None,
    empty_bound: float = 0.0,
) -> None:
    if outs[0].numel() == 0:
        return
    operands = _Operands()
    head = operands.edge_terms(terms, gate, mask), REDUCERS.index(reducer), _grouping(grouping)
    _call("reduce", outs[0].device, (*head, empty_bound, *map(_address, outs)))


def map_edges(
    terms: Terms,
    out: Tensor,
    *,
    dot: Read | None = None,
    gate: tuple[Terms, Read] | None = None,
    mask: Read | None = None,
) -> None:
    if out.numel() == 0:
        return
    operands = _Operands()
    head = operands.edge_terms(terms, gate, mask), operands.operand(dot)
    _call("map", out.device, (*head, out.shape[0], out.data_ptr()))


def _call_matmul(name: str, products: Sequence[Product], ptr: Tensor | None) -> None:
    operands, problems = _Operands(), []
    bounds: tuple[int, bool, int] = 0, False, 1
    if ptr is not None:
        ptr = ptr.contiguous()
        bounds = ptr.data_ptr(), ptr.dtype == torch.int64, ptr.numel() - 1
    for x, y, weight, bias in products:
        if y.data.shape[1] > 0:
            positions = (x.data if x.rows is None else x.rows).shape[0]
            described = operands.rows(x), operands.rows(y), (*bounds, positions)
            problems.append((*described, *operands.weight(weight, bias)))
    first = products[0].weight
    dtype = first.dtype
    tf32 = dtype == torch.float32 and torch.backends.cuda.matmul.fp32_precision == "tf32"
    _call(name, first.device, (FLOATS.index(dtype), tf32, *problems))


def typed_matmul(products: Sequence[Product], ptr: Tensor | None) -> None:
    """Writes each product's `y`."""
    _call_matmul("typed_matmul", products, ptr)


def weight_gradient(products: Sequence[Product], ptr: Tensor | None) -> None:
    """Writes each product's `weight` and `bias`."""
    _call_matmul("weight_gradient", products, ptr)
