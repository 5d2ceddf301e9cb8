"""Ops that add rows up: sums, extremes, matrix products and losses."""

import math
from typing import Any

import torch
from torch import Tensor

from gnnlayers._backend import FLOATS, accumulator, outruns_torchs_product
from gnnlayers._capture.axes import fixed
from gnnlayers._capture.refusal import Refusal
from gnnlayers._capture.rules.elementwise import pointwise
from gnnlayers._capture.rules.table import MIXES_ROWS, PaddedCall, rule
from gnnlayers._primitives import Factors, LiveSum, segment_matmul, transposed_matmul

_NONE, _MEAN, _SUM = range(3)  # a loss's reductions
_LEAST_PRODUCTS, _LEAST_WIDTH, _MOST_DEPTH = 2e8, 48, 512  # where cuBLAS is overtaken on an H100


def _dims(call: PaddedCall) -> list[int]:
    dims, count = call["dim"], call["self"].dim()
    dims = [dims] if isinstance(dims, int) else dims or range(count)
    return [dim % count for dim in dims]


def _mixes(call: PaddedCall) -> bool:
    axes = call.axes("self")
    return any(axes) and any(axes[dim] for dim in _dims(call))


def _count(call: PaddedCall) -> Tensor:
    shape, axes, dims = call["self"].shape, call.axes("self"), _dims(call)
    return call.padding.elements([shape[dim] for dim in dims], [axes[dim] for dim in dims])


def _sums_rows(call: PaddedCall) -> bool:
    """As for a bias's gradient."""
    x = call["self"]
    is_matrix = x.layout == torch.strided and x.dim() > 1 and x.numel() > len(x)
    is_matrix = is_matrix and (x.dim() == 2 or x.is_contiguous())
    return is_matrix and x.device == call.padding.device and _dims(call) == [0]


def _wide_sum(call: PaddedCall) -> Tensor:
    """Of floats, in the shape of the result and the accumulator's type."""
    x, dims = call["self"], _dims(call)
    if not (_sums_rows(call) and x.dtype in FLOATS):
        wide = accumulator(x.dtype)
        return call.filled("self", 0, dims).sum(dims, bool(call["keepdim"]), dtype=wide)
    axis = call.axes("self")[0] or (fixed(len(x)),)
    ptr = call.padding.live_segment(axis) if len(axis) == 1 else None
    (total,) = LiveSum(x.flatten(1), call.padding.mask(axis).int() - 1, ptr).run()
    return total.view(*[1] * bool(call["keepdim"]), *x.shape[1:])


@rule("sum nansum mean", always=True)
def total(call: PaddedCall) -> Tensor:
    name, dtype = call.op.overloadpacket.__name__, call.plain.result.dtype
    if call["out"] is not None and not _mixes(call):
        return call.run()
    is_sum = name == "sum" and call["self"].dtype == dtype and dtype in FLOATS
    if is_sum and (_mixes(call) or _sums_rows(call)):
        return _wide_sum(call).to(dtype)
    if not _mixes(call):
        return call.run()
    if name == "mean":
        out = _wide_sum(call) / _count(call)
        return out.to(dtype)
    return call.run(self=call.filled("self", 0, _dims(call)))


def _extreme(dtype: torch.dtype, lowest: bool) -> Any:
    if dtype.is_floating_point:
        return -math.inf if lowest else math.inf
    if dtype == torch.bool:
        return not lowest
    return torch.iinfo(dtype).min if lowest else torch.iinfo(dtype).max


@rule("amax amin max min argmax argmin logsumexp any all prod count_nonzero linalg_vector_norm")
def with_identity(call: PaddedCall) -> Any:
    """The padding gets the value that changes nothing."""
    name, dtype = call.op.overloadpacket.__name__, call["self"].dtype
    if call["other"] is not None:
        return pointwise(call)
    if not _mixes(call):
        return call.run()
    axes, dims = call.axes("self"), _dims(call)
    has_positions = name.startswith("arg") or isinstance(call.plain.result, list)
    # Padding before or among the live rows would shift a position.
    if has_positions and any(len(axes[dim]) > (dim == dims[0]) for dim in dims):
        raise Refusal(MIXES_ROWS)
    if name.endswith(("max", "min", "logsumexp")):
        value = _extreme(dtype, not name.endswith("min"))
    elif name == "linalg_vector_norm":
        value = 0 if call["ord"] >= 0 else math.inf
    else:
        value = int(name in ("all", "prod"))
    return call.run(self=call.filled("self", value, dims))


@rule("var std var_mean std_mean")
def variance(call: PaddedCall) -> Any:
    if not _mixes(call):
        return call.run()
    name, dtype = call.op.overloadpacket.__name__, call["self"].dtype
    dims, count = _dims(call), _count(call)
    axes = [axis if dim in dims else () for dim, axis in enumerate(call.axes("self"))]
    x = call.filled("self", 0, dims).to(accumulator(dtype))
    mean = x.sum(dims, keepdim=True) / count
    squares = call.padding.filled(x - mean, axes).square().sum(dims, bool(call["keepdim"]))
    out = squares / (count.to(x.dtype) - (1 if call["correction"] is None else call["correction"]))
    out = (out.sqrt() if name.startswith("std") else out).to(dtype)
    return (out, mean.view(out.shape).to(dtype)) if name.endswith("mean") else out


@rule("_softmax _log_softmax _safe_softmax")
def softmax(call: PaddedCall) -> Tensor:
    return call.run(self=call.filled("self", -math.inf, [call.dim()]))


@rule("_softmax_backward_data _log_softmax_backward_data")
def softmax_backward(call: PaddedCall) -> Tensor:
    dims = [call.dim("output")]
    return call.run(**{name: call.filled(name, 0, dims) for name in ("grad_output", "output")})


# Each product's two factors. It sums over the last dim of the first.
_FACTORS = {
    "mm": ("self", "mat2"),
    "bmm": ("self", "mat2"),
    "addmm": ("mat1", "mat2"),
    "baddbmm": ("batch1", "batch2"),
    "mv": ("self", "vec"),
    "addmv": ("mat", "vec"),
    "dot": ("self", "tensor"),
}


def _suits_our_matmul(like: Tensor, rows: int, depth: int, width: int) -> bool:
    """On a GPU it runs float32 on the tensor cores, with no loss of digits. A replay has no
    Python to pay for, so it gains on fewer rows than an eager call does."""
    is_large = rows * depth * width >= _LEAST_PRODUCTS and min(depth, width) >= _LEAST_WIDTH
    is_single = like.is_cuda and like.dtype == torch.float32
    return is_large and depth <= _MOST_DEPTH and is_single and outruns_torchs_product(like.device)


def _live_product(call: PaddedCall, left: str, bias: Tensor | None) -> Tensor:
    """The kernel would compute a NaN of the padding again, and slowly."""
    a, b, rows = call[left], call["mat2"], call.axes(left)[0]
    if len(rows) != 1:
        return segment_matmul(Factors(call.filled(left), b, bias), None)
    ptr = call.padding.live_segment(rows)
    return segment_matmul(Factors(a, b[None], bias if bias is None else bias[None]), ptr)


@rule(" ".join(_FACTORS), always=True)
def product(call: PaddedCall) -> Tensor:
    name = call.op.overloadpacket.__name__
    left, right = _FACTORS[name.removesuffix("_")]
    a, b, axis = call[left], call[right], call.axes(left)[-1]
    if call["out"] is not None or call["out_dtype"] is not None:
        name = ""
    # A weight's gradient, for which our kernel stops at the live count and so needs no masks.
    if name == "mm" and len(axis) == 1 and a.dtype in FLOATS and a.numel() and b.numel():
        return transposed_matmul(a.T, b, call.padding.live_segment(axis))[0]
    if (
        name == "mm"
        and not axis
        and a.stride(0) == 1
        and _suits_our_matmul(a, len(b), b.shape[1], len(a))
    ):
        return transposed_matmul(a.T, b, call.padding.live_segment((fixed(len(b)),)))[0]
    if not axis:
        bias = call["self"] if name == "addmm" else None
        is_linear = (
            bias is not None and bias.shape == b.shape[1:] and call["alpha"] == call["beta"] == 1
        )
        if (name == "mm" or is_linear) and _suits_our_matmul(a, len(a), *b.shape):
            return _live_product(call, left, bias)
        return call.run()
    dims = {left: a.dim() - 1, right: max(b.dim() - 2, 0)}
    return call.run(**{name: call.filled(name, 0, [dim]) for name, dim in dims.items()})


_LOSSES = """mse_loss smooth_l1_loss huber_loss soft_margin_loss binary_cross_entropy
    binary_cross_entropy_with_logits"""


def _operands(call: PaddedCall) -> dict[str, Tensor]:
    """Cross entropy asserts that they are probabilities."""
    checks = call.op.overloadpacket.__name__ == "binary_cross_entropy"
    return {name: call.filled(name) for name in ("self", "target") if checks}


def _broadcast_axes(call: PaddedCall, out: Tensor) -> Any:
    shapes = [call.pair(name)[0].shape for name in ("self", "target")]
    return call.padding.axes.of_shape(torch.broadcast_shapes(*shapes), out.shape)


@rule(_LOSSES)
def loss(call: PaddedCall) -> Tensor:
    terms = call.run(reduction=_NONE, **_operands(call))
    if call["reduction"] == _NONE:
        return terms
    axes = _broadcast_axes(call, terms)
    out = call.padding.filled(terms, axes).sum(dtype=accumulator(terms.dtype))
    if call["reduction"] == _MEAN:
        out = out / call.padding.elements(terms.shape, axes)
    return out.to(terms.dtype)


@rule(" ".join(f"{name}_backward" for name in _LOSSES.split()))
def loss_backward(call: PaddedCall) -> Tensor:
    if call["reduction"] != _MEAN:
        return call.run()
    x, grad = call["self"], call["grad_output"]
    share = grad.to(accumulator(grad.dtype)) / call.padding.elements(x.shape, call.axes("self"))
    return call.run(reduction=_SUM, grad_output=share.to(grad.dtype))


@rule("nll_loss_forward nll_loss_backward")
def nll_loss(call: PaddedCall) -> Any:
    if len(call.axes("self")[-1]) > 1:
        raise Refusal(MIXES_ROWS)
    return call.run(target=call.filled("target", call["ignore_index"]))
