"""The norms, and our own kernels."""

from typing import Any

from torch import Tensor

from gnnlayers._backend import FLOATS, accumulator
from gnnlayers._capture.axes import fixed, joined
from gnnlayers._capture.dispatch import memory_of
from gnnlayers._capture.refusal import Refusal
from gnnlayers._capture.rules.table import MIXES_ROWS, PaddedCall, rule
from gnnlayers._primitives import WIDEST_NORM, BatchNorm, BatchNormBackward, LayerNorm
from gnnlayers.graph import BuildCSR


@rule(
    """_fused_rms_norm _thnn_fused_gru_cell _thnn_fused_lstm_cell
    gnnlayers.spmm gnnlayers.sddmm gnnlayers.edge_softmax gnnlayers.edge_softmax_backward
    gnnlayers.edge_program gnnlayers.layer_norm
    gnnlayers.graph_norm gnnlayers.graph_norm_backward""",
    sized="adj_sizes call_adj_sizes",
)
def unchanged(call: PaddedCall) -> Any:
    """Torch's keep rows apart. Ours follow a CSR, from which the padded edges are dropped."""
    return call.run()


@rule(
    """_fused_rms_norm_backward _thnn_fused_gru_cell_backward
    _thnn_fused_lstm_cell_backward_impl gnnlayers.layer_norm_backward
    gnnlayers.attention gnnlayers.attention_backward""",
    sized="adj_sizes call_adj_sizes",
)
def zeroed(call: PaddedCall) -> Any:
    """These sum a parameter's gradient over all rows, to which rows of zeros add nothing."""
    floats = [n for n, t in call.named.items() if isinstance(t, Tensor) and t.dtype in FLOATS]
    return call.run(**{name: call.filled(name) for name in floats})


def _our_layer_norm(call: PaddedCall, x: Tensor, eps: float) -> LayerNorm:
    weight, bias = _wide(call, "weight", "bias")
    return LayerNorm(x.contiguous(), weight, bias, eps, relu=False)


@rule("native_layer_norm", always=True)
def layer_norm(call: PaddedCall) -> Any:
    """Torch's gives each row a block of threads. It stays only if its statistics are read."""
    (out, mean, rstd), x, shape = call.run(), call["input"], call["normalized_shape"]
    dtypes = {getattr(call[name], "dtype", None) for name in ("input", "weight", "bias")}
    is_narrow = x.dim() == 2 and len(shape) == 1 and x.numel() > 0 and shape[0] <= WIDEST_NORM
    if is_narrow and dtypes == {accumulator(x.dtype)}:
        call.padding.epsilons[memory_of(mean)] = call["eps"]
        (out,) = _our_layer_norm(call, x, call["eps"]).run()
    return out, mean, rstd


@rule("native_layer_norm_backward", always=True)
def layer_norm_backward(call: PaddedCall) -> Any:
    if (eps := call.padding.epsilons.get(memory_of(call["mean"]))) is None:
        return zeroed(call)
    forward = _our_layer_norm(call, call.filled("input"), eps)
    outs = LayerNorm._backward(forward, call.filled("grad_out"), ["x", "weight", "bias"], []).run()
    wanted = zip(outs, call["output_mask"], strict=True)
    return tuple(out if is_wanted else None for out, is_wanted in wanted)


@rule("gnnlayers.build_csr", sized="sizes loops")
def build_csr(call: PaddedCall) -> list[Tensor]:
    if not (call.is_padded() or call.moved()):
        return call.run()
    axes, loops, names = call.padding.axes, call["loops"], call["names"]
    targets, edges, indices = axes.of_shape(*call.pair("sizes")), call.axes("indices", 0), []
    for index, size, target in zip(call["indices"], call["sizes"], targets, strict=True):
        if names:
            indices.append(call.padding.index(index, edges, size, target, drops=True))
        elif len(target) <= 1:
            indices.append(call.padding.filled(index, edges, -1))
        else:
            raise Refusal("indexes nodes or edges that it has concatenated")
    for target in filter(None, targets[: call["sorts"]]):
        axes.declare((target[0]._replace(extra=target[0].extra + 1),))  # of a rowptr
    if loops is not None:
        if targets[0] != targets[1]:
            raise Refusal("adds loops to a graph between two sets of nodes")
        axes.declare(
            joined([*(edges[0] or [fixed(len(indices[0]))]), *(targets[0] or [fixed(loops)])])
        )
    # Without names it makes no checked copies, which come before the two with loops.
    outs = list(BuildCSR(indices, call["sizes"], (), call["sorts"], loops, call["is_sorted"]).run())
    at = len(outs) - 2 * (loops is not None)
    return [*outs[:at], *(indices if names else ()), *outs[at:]]


def _fuses(call: PaddedCall, training: bool) -> bool:
    """Whether our kernel takes a batch norm. If not, torch's has no statistics to spoil."""
    x, axes = call["input"], call.axes("input")
    fuses = training and x.dim() == 2 and x.dtype in FLOATS and x.numel() > 0
    if axes[1] or (training and any(axes) and not fuses):
        raise Refusal(MIXES_ROWS)
    return fuses


def _wide(call: PaddedCall, *names: str) -> list[Any]:
    dtype = accumulator(call["input"].dtype)
    return [None if call[name] is None else call[name].to(dtype).contiguous() for name in names]


def _mask(call: PaddedCall) -> Tensor | None:
    axis = call.axes("input")[0]
    return call.padding.mask(axis) if axis else None


@rule("native_batch_norm", always=True)
def batch_norm(call: PaddedCall) -> Any:
    if not _fuses(call, call["training"]):
        return call.run()
    names = "weight", "bias", "running_mean", "running_var"
    vectors = weight, bias, mean, var = _wide(call, *names)
    numbers = call["momentum"], call["eps"]
    outs = BatchNorm(call["input"], _mask(call), weight, bias, mean, var, *numbers).run()
    for name, updated in zip(names[2:], vectors[2:], strict=True):
        if updated is not None and not updated.is_set_to(call[name]):
            call[name].copy_(updated)
    return tuple(outs)


@rule("native_batch_norm_backward", always=True)
def batch_norm_backward(call: PaddedCall) -> Any:
    if not _fuses(call, call["train"]):
        return zeroed(call)
    x, vectors = call["input"], _wide(call, "weight", "save_mean", "save_invstd")
    outs = BatchNormBackward(call["grad_out"].to(x.dtype), x, _mask(call), *vectors).run()
    plains = zip(outs, call.plain.result, strict=True)
    return tuple(None if plain is None else out.to(plain.dtype) for out, plain in plains)
