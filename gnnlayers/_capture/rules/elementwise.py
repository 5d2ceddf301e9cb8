"""Ops that keep rows apart, and those that make new tensors."""

from typing import Any

import torch
from torch import Tensor

from gnnlayers._capture import dispatch
from gnnlayers._capture.refusal import Refusal
from gnnlayers._capture.rules.table import MIXES_ROWS, PaddedCall, rule

# These are elementwise too, though some release of torch does not tag them so.
_UNTAGGED = """
    _to_copy clone copy fill zero where masked_fill floor_divide rsub lerp
    empty_like zeros_like ones_like full_like rand_like randn_like randint_like
    native_dropout native_dropout_backward normal uniform exponential
    threshold leaky_relu elu celu gelu silu mish softplus hardtanh hardswish hardsigmoid
    hardshrink softshrink log_sigmoid_forward _prelu_kernel
    threshold_backward leaky_relu_backward elu_backward gelu_backward silu_backward mish_backward
    softplus_backward hardtanh_backward hardswish_backward hardsigmoid_backward hardshrink_backward
    softshrink_backward log_sigmoid_backward _prelu_kernel_backward
"""


@rule(f"pointwise {_UNTAGGED}", sized=None)
def pointwise(call: PaddedCall) -> Any:
    """A number such as `x.size(0)` becomes a tensor, which is made of the live count."""
    if not (moved := call.moved()):
        return call.run()
    # A half type would round the count.
    named = dispatch.mapped(lambda t: t.float() if _is_half(t) else t, Tensor, call.named)
    for name in moved:
        named[name] = call.padding.number(call.padding.axes.formula(*call.pair(name)))
    keywords = {n: named.pop(n) for n in [*named] if dispatch.parameters(call.op)[n].kwarg_only}
    out = call.op.overloadpacket(*named.values(), **keywords)
    if call.in_place:
        return out if out is call["self"] else call["self"].copy_(out)
    return out.to(call.plain.result.dtype)


def _is_half(tensor: Tensor) -> bool:
    return tensor.is_floating_point() and tensor.element_size() == 2


@rule(
    """empty zeros ones full rand randn empty_strided new_empty new_zeros new_ones new_full
    new_empty_strided""",
    sized="size stride",
    always=True,
)
def factory(call: PaddedCall) -> Tensor:
    """`x.new_zeros` becomes `zeros`, which need not wait for x."""
    if (like := call["self"]) is None or like.layout != torch.strided:
        return call.run()
    op = getattr(dispatch.aten, call.op.overloadpacket.__name__.removeprefix("new_"))
    given = {name: value for name, value in call.named.items() if value is not None}
    del given["self"]
    return op(**{"dtype": like.dtype, "device": like.device} | given)


@rule("randint", sized="size high")
def randint(call: PaddedCall) -> Tensor:
    """As for random pairs of nodes, which must be live ones."""
    if "high" not in call.moved():
        return call.run()
    low, high = call["low"] or 0, call.padding.number(call.padding.axes.formula(*call.pair("high")))
    drawn = torch.randint(2**62, call["size"], device=call["device"])
    return (drawn % (high - low) + low).to(call.plain.result.dtype)


@rule("arange", sized="end")
def arange(call: PaddedCall) -> Tensor:
    out = call.run()
    if len(call.padding.axes.of(call.plain.result.shape[0], len(out))) > 1:
        raise Refusal(MIXES_ROWS)
    return out


@rule("bernoulli")
def bernoulli(call: PaddedCall) -> Tensor:
    """It asserts that a tensor of probabilities holds such."""
    name = "self" if "p" not in dispatch.parameters(call.op) else "p"
    return call.run(**{name: call.filled(name)}) if isinstance(call[name], Tensor) else call.run()
