"""Rules for the gathers that begin an expression, and for the scatters that end one."""

from typing import Any

import torch
from torch import Tensor

from gnnlayers._backend import FLOATS, modes
from gnnlayers._compiler.expression import Expression, Leaf, Pointwise
from gnnlayers._compiler.lazy import Lazy
from gnnlayers._compiler.lower import is_stored_by_choice, reduced
from gnnlayers._compiler.route import note, note_scatter
from gnnlayers._compiler.rules import is_plain
from gnnlayers._compiler.trace import Call, Trace, rule
from gnnlayers._primitives import gather
from gnnlayers.graph import EDGE, RELATION


def _holds_floats(trace: Trace, tensor: Any, dim: Any) -> bool:
    if not (is_plain(tensor) and type(dim) is int and -tensor.dim() <= dim < tensor.dim()):
        return False
    return tensor.dtype in FLOATS and tensor.device == trace.edges.device and tensor.numel() > 0


@rule("index_select", on_real=True)
def index_select(trace: Trace, call: Call, input: Any, dim: Any, index: Any) -> Any:
    edges = trace.edges
    if not _holds_floats(trace, input, dim) or not is_plain(index) or index.dim() != 1:
        return None
    role, rows = edges.role_of(index), input.shape[dim]
    # A negative index is one that only `table[index]` takes.
    if role is None and call.name != "__getitem__" and edges.takes_relation(index, rows):
        role = RELATION
    if role is None or not edges.has(role, rows):
        return None
    if dim % input.dim() == 0:
        return trace.lazy(Pointwise.of(Leaf(input, role)))
    note("store", "an axis before the nodes")
    return gather(edges.csr_by(role), input.movedim(dim, 0)).movedim(0, dim).contiguous()


@rule("__getitem__", on_real=True)
def get_item(trace: Trace, call: Call, input: Any, index: Any) -> Any:
    return index_select(trace, call, input, 0, index)


@rule("embedding", on_real=True)
def embedding(trace: Trace, call: Call, input: Any, weight: Any, **options: Any) -> Any:
    is_lookup = not any(options.get(name) for name in ("max_norm", "scale_grad_by_freq", "sparse"))
    is_lookup = (
        is_lookup and call.func is not torch.embedding and options.get("padding_idx") is None
    )
    return index_select(trace, call, weight, 0, input) if is_lookup else None


class _Adopt(torch.autograd.Function):
    """New zeros take over a sum's memory, which spares adding it to them."""

    @staticmethod
    def forward(ctx: Any, zeros: Any, total: Tensor) -> Tensor:
        ctx.mark_dirty(zeros.set_(total))
        return zeros

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[None, Tensor]:
        return None, grad


_adopt = modes.direct_apply(_Adopt)


def _total(trace: Trace, src: Tensor, role: int, reduce: str) -> Tensor:
    is_count = src is trace.ones and src.dim() == 1 and reduce == "sum" and not src.requires_grad
    if is_count and modes.is_eager():
        return trace.edges.csr_by(role).check().rowptr.diff().to(src.dtype)
    if not isinstance(src, Lazy):
        value: Expression = Pointwise.of(Leaf(src, EDGE))
    elif isinstance(value := src.current(), Pointwise) and is_stored_by_choice(value):
        value = src.computed()  # which a softmax then divides by this sum
    with modes.without_autocast():
        return reduced(trace.edges, value, role, reduce)


def _scatter(
    trace: Trace, call: Call, out: Any, dim: Any, index: Any, src: Any, reduce: str, replaces: bool
) -> Any:
    """With `replaces`, a node that has edges forgets what it held."""
    edges = trace.edges
    if not _holds_floats(trace, out, dim) or not (isinstance(src, Lazy) or is_plain(src)):
        return None
    dim %= out.dim()
    others = [(*t.shape[:dim], *t.shape[dim + 1 :], t.dtype, t.device) for t in (out, src)]
    role = edges.role_of(index, dim if index.dim() > 1 else 0)
    if (
        role is None
        or others[0] != others[1]
        or src.shape[dim] != edges.count
        or not edges.has(role, out.shape[dim])
    ):
        return None
    if dim:
        src = (src.as_tensor() if isinstance(src, Lazy) else src).movedim(dim, 0)
    note_scatter()
    total = _total(trace, src, role, reduce)
    total = total.movedim(0, dim) if dim else total
    if trace.zeros.pop(id(out), None) is not None:
        adopts = reduce == "sum" and total.is_contiguous() and modes.is_eager()
        return total if not call.in_place else _adopt(out, total) if adopts else out.copy_(total)
    if not replaces:
        return out.add_(total) if call.in_place else out + total
    has_edges = edges.csr_by(role).rowptr.diff() > 0
    total = torch.where(has_edges.view(-1, *[1] * (out.dim() - 1 - dim)), total, out)
    return out.copy_(total) if call.in_place else total


def aggregate(
    messages: Lazy, index: Any, dim: int, nodes: int | None, reduce: str
) -> Tensor | None:
    """What PyG's `scatter` would come to under the trace, without the dozen functions that it
    takes, and without their zeros. None leaves it to those."""
    with modes.paused(Trace) as trace:
        is_own = trace is not None and messages.edges is trace.edges
        if not (is_own and dim in (0, -messages.dim()) and messages.dtype in FLOATS):
            return None
        edges = trace.edges
        if 0 in messages.shape or not (is_plain(index) and index.dim() == 1):
            return None
        if not trace.is_in_charge():
            return None
        if (role := edges.role_of(index)) is None or not (nodes and edges.has(role, nodes)):
            return None
        note_scatter()
        out = _total(trace, messages, role, reduce)
        messages.is_bypassed |= not messages.is_computed
        # The caller may edit it, and backward reads an extreme.
        return out.contiguous().clone() if reduce in ("min", "max") else out.contiguous()


@rule("scatter_add", on_real=True)
def scatter_add(trace: Trace, call: Call, input: Any, dim: Any, index: Any, src: Any) -> Any:
    return scatter_reduce(trace, call, input, dim, index, src, "sum")


@rule("scatter_reduce", on_real=True)
def scatter_reduce(
    trace: Trace,
    call: Call,
    input: Any,
    dim: Any,
    index: Any,
    src: Any,
    reduce: str,
    *,
    include_self: bool = True,
) -> Any:
    if not (is_plain(index) and isinstance(src, Tensor) and index.shape == src.shape):
        return None
    if reduce == "sum" or (reduce in ("amin", "amax") and not include_self):
        return _scatter(trace, call, input, dim, index, src, reduce[-3:], not include_self)
    return None


@rule("index_add", on_real=True)
def index_add(trace: Trace, call: Call, input: Any, dim: Any, index: Any, source: Any) -> Any:
    is_vector = is_plain(index) and index.dim() == 1
    return _scatter(trace, call, input, dim, index, source, "sum", False) if is_vector else None
