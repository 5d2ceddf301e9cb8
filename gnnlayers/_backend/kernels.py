"""Calls the kernels on tensors, through csrc/binding.

Callers pass checked arguments and the outputs. Index tensors are contiguous int32. Arguments are
plain tuples because on a small graph this host code is most of a call's time.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from gnnlayers._backend import modes
from gnnlayers._backend.modules import SERVED, module_for, why_unserved

# Numbered as DType is.
FLOATS = {torch.float16: 0, torch.bfloat16: 1, torch.float32: 2, torch.float64: 3}
# Rows, edges and groups are counted in int32, with room for the work list's extra items.
MOST_ROWS = 2**31 - 2**24

_HUGE_BYTES = 4 << 20

# A tensor, and the index that picks its rows; None takes them in turn.
Read = tuple[Tensor, Tensor | None]
# The operands, the combine, the gate's combine, the mask, and a message's shape. The operands are
# lhs, rhs, weight and a map's factor; then, with a gate, its lhs, rhs, weight and extreme.
Terms = tuple[list[Read | None], str, str, Read | None, Sequence[int]]
# x and its index, y and its index, the weight [[types, [heads,]] k, n], and the bias.
Product = tuple[Tensor, Tensor | None, Tensor, Tensor | None, Tensor, Tensor | None]
# The number of positions, the offsets, the work list, and perhaps each position's group.
Groups = tuple[int, Tensor, Tensor, Tensor | None]
# A sparse matrix's offsets, rows, columns and values, with None for what a kernel leaves alone.
Matrix = tuple[Tensor, Tensor | None, Tensor | None, Tensor | None]


class Grouping(NamedTuple):
    """Positions sorted by group: group g owns `order[offsets[g]:offsets[g + 1]]`."""

    order: Any  # a tensor, or None if the positions came sorted
    offsets: Tensor
    work: Tensor  # the CUDA work list; empty elsewhere


def accumulator(dtype: torch.dtype) -> torch.dtype:
    return torch.float64 if dtype == torch.float64 else torch.float32


def empty(like: Tensor, *shape: int, dtype: torch.dtype | None = None) -> Tensor:
    """An output on the device of `like`."""
    # By position, torch would first try the tuple as one integer, which takes a third of the time.
    out = like.new_empty(size=shape, dtype=dtype)
    if out.is_cpu and type(out) is Tensor and out.nbytes >= _HUGE_BYTES and modes.can_read(out):
        module_for("cpu").prefer_huge_pages(out.data_ptr(), out.nbytes)
    return out


def release_freed_memory(device: torch.device) -> None:
    """Call after dropping large tensors for good. A GPU's go back to torch's allocator."""
    if device.type == "cpu" and device in SERVED:
        module_for("cpu").release_freed_memory()


def with_dense_rows(grad: Tensor) -> Tensor:
    """A gradient may come with any strides. It is copied once here, and not for each kernel."""
    return grad if grad.stride(-1) == 1 else grad.contiguous()


def work_items(index: Tensor, groups: int) -> int:
    if not index.is_cuda:
        return 0
    chunk = module_for("cuda").CHUNK
    return groups + 2 * ((index.shape[0] + chunk - 1) // chunk)


def checksum(tensor: Tensor) -> int | None:
    """A digest of a tensor's values, for which a GPU syncs; None on a device without kernels."""
    if tensor.device not in SERVED and why_unserved(tensor.device):
        return None
    return _call("checksum", tensor, tensor)


def _call(name: str, out: Tensor, *arguments: Any) -> Any:
    device = out.get_device()
    if device < 0:
        return getattr(module_for("cpu"), name)((out, 0, 0, torch.get_num_threads()), *arguments)
    if device == modes.current_device():
        where = out, device, modes.current_stream(device), 0
        return getattr(module_for("cuda"), name)(where, *arguments)
    with torch.cuda.device(device):
        return _call(name, out, *arguments)


def sort(keys: Tensor, bits: int, sorted_keys: Tensor, order: Tensor) -> None:
    _call("sort", order, keys, bits, sorted_keys, order)


def group(sides: list[tuple[Any, ...]]) -> None:
    """A side is its index, keys, order, other index, that one sorted, offsets and work list; see
    csrc/common/group.h."""
    _call("group", sides[0][5], sides)


def copy_indices(indices: list[Tensor], copy: Tensor) -> list[int]:
    """Fills the rows of `copy` from int32 or int64 vectors and matrices, and syncs. Gives each
    row's largest value plus one, which is above `MOST_ROWS` if it has a negative one."""
    return _call("copy_indices", copy, indices, copy)


def add_loops(source: Tensor, target: Tensor, new_source: Tensor, new_target: Tensor) -> None:
    _call("add_loops", source, source, target, new_source, new_target)


def reduce(
    terms: Terms,
    reducer: str,
    grouping: Groups,
    outs: list[Tensor],
    empty_bound: float = 0,
    scale: Tensor | None = None,
    start: Read | None = None,
    epsilon: Tensor | None = None,
) -> None:
    out, ending = outs[0], (scale, start, epsilon)
    _call("reduce", out, FLOATS[out.dtype], terms, reducer, grouping, empty_bound, outs, *ending)


def map_edges(terms: Terms, dtype: torch.dtype, out: Tensor, summed: bool = False) -> None:
    _call("map", out, FLOATS[dtype], terms, summed, out)


def relate(
    dtype: torch.dtype,
    kind: tuple[str, str, str, int, int],
    grouping: Groups,
    edges: tuple[Tensor | None, Tensor | None, Tensor | None],
    reads: list[Read | None],
    degree: Tensor | None,
    empty_bound: float,
    out: Tensor,
    start_gradient: Tensor | None = None,
) -> None:
    """`kind` is the step, the combine, the aggregate, the batch and the width. `edges` is their
    order, mask and weights. `reads` are [batch, rows, *]; see csrc/common/relate.h."""
    rest = degree, empty_bound, out, start_gradient
    _call("relate", out, FLOATS[dtype], kind, grouping, edges, reads, *rest)


def attend(
    kind: tuple[str, str, float],
    grouping: Groups,
    edges: tuple[Tensor | None, Tensor, Tensor | None],
    values: list[Any],
    dropout: tuple[Tensor | None, int, float],
    outs: list[Tensor | None],
) -> None:
    """`kind` is the step, the score and its factor. `edges` is their order, other end and mask, and
    `dropout` the seed, the threshold and the scale. See csrc/common/attend.h for the rest."""
    _call(
        "attend", values[0], FLOATS[values[0].dtype], kind, grouping, edges, values, dropout, outs
    )


def normalise(
    values: Sequence[Tensor],
    upstream: Tensor | None,
    epsilon: float,
    rectifies: bool,
    parts: int,
    out: Tensor,
    sums: Tensor | None,
) -> None:
    """`values` are x, the scale and the shift; see csrc/common/norm.h."""
    options = epsilon, rectifies, parts
    _call("normalise", out, FLOATS[out.dtype], list(values), upstream, *options, out, sums)


def _multiply(name: str, out: Tensor, *arguments: Any) -> None:
    dtype = out.dtype
    _call(name, out, FLOATS[dtype], dtype is torch.float32 and modes.allows_tf32(), *arguments)


def typed_matmul(products: list[Product], ptr: Tensor | None) -> None:
    """Writes each product's y."""
    _multiply("typed_matmul", products[0][2], products, ptr, None)


def weight_gradient(products: list[Product], ptr: Tensor | None) -> None:
    """Writes each product's weight and bias."""
    _multiply("weight_gradient", products[0][4], products, ptr, None)


def both_gradients(
    product: Product, ptr: Tensor | None, weight: Tensor, by_x: Tensor, index: Tensor | None
) -> None:
    """As `weight_gradient`, and writes the gradient of x under `weight`, which is not empty, to the
    rows of `by_x` that `index` names. A GPU reads y once for both."""
    backward = product[2], product[3], by_x, index, weight.mT, None
    _multiply("weight_gradient", by_x, [product], ptr, backward)


def product_pattern(a: Matrix, b: Matrix, c: Matrix, width: int) -> None:
    """Without c's columns, writes its rows' lengths to `offsets[1:]`; with them, its entries."""
    _call("product_pattern", c[0], a, b, c, width)


def sparse_product(
    matrices: Sequence[Any], width: int, unknown: int, grouping: Grouping, positions: int
) -> None:
    """Writes the values of `matrices[unknown]`; see csrc/common/sparse_product.h."""
    out, cut = matrices[unknown][3], (positions, grouping.offsets, grouping.work)
    _call("sparse_product", out, FLOATS[out.dtype], *matrices, width, unknown, cut, grouping.order)
