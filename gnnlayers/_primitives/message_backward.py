"""The backward of SpMM and of SDDMM, which are made of each other to any order.

Take the scalar `sum over edges and columns of message * upstream`. Its derivative by the weight is
an SDDMM, and that by an operand is an SpMM onto the operand's rows, or an SDDMM if it has one for
each edge.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from gnnlayers._backend import ByName, Needs, fall_back, modes
from gnnlayers._primitives.bias import column_sums
from gnnlayers._primitives.combines import COMBINES, CURVED, AsMessage, ByFunctor
from gnnlayers._primitives.message import ABSENT, BackwardMask, Epilogue, Message, Operand
from gnnlayers._primitives.sddmm import SDDMM, sddmm
from gnnlayers._primitives.spmm import MOMENTS, SpMM, scatter, spmm
from gnnlayers.graph import CSR, EDGE, SOURCE, TARGET

_LHS, _RHS, _WEIGHT = "message.lhs.data", "message.rhs.data", "message.weight.data"
_ADDEND, _EPS = "epilogue.addend", "epilogue.eps"


class _Scalar(NamedTuple):
    adj: CSR
    shape: Sequence[int]
    message: Message
    upstream: Operand
    mask: BackwardMask

    def gradients(self, needs: Needs, of_lhs: Epilogue) -> ByName:
        """`of_lhs` ends the sum that gives the gradient of lhs."""
        (name, lhs, rhs, weight), found = self.message, {}
        _, d_lhs, d_rhs = COMBINES[name]
        if _RHS in needs:
            found[_RHS] = self._by_operand("rhs", needs[_RHS], Epilogue())
        if _LHS in needs:
            alike = d_lhs == d_rhs and isinstance(d_lhs, ByFunctor) and name not in CURVED
            if alike and rhs.by == EDGE and needs.get(_RHS, ())[1:] == (*self.shape,):
                # Each edge's gradient is there already.
                stored = Message("copy", Operand(found[_RHS], EDGE))
                found[_LHS] = self.sum(stored, BackwardMask(), lhs.by, needs[_LHS], of_lhs)
            else:
                found[_LHS] = self._by_operand("lhs", needs[_LHS], of_lhs)
        if _WEIGHT in needs:
            plain = Message(name, lhs, rhs)
            dots = sddmm(self.adj, plain, self.upstream, shape=self.shape, mask=self.mask)
            dots = dots if weight.by == EDGE else scatter(self.adj.by(weight.by), dots)
            found[_WEIGHT] = dots.sum_to_size(needs[_WEIGHT])
        return found

    def _by_operand(self, name: str, size: torch.Size, epilogue: Epilogue) -> Tensor:
        """`name` is lhs or rhs."""
        (forward, lhs, rhs, weight), mask = self.message, self.mask
        own, other = (lhs, rhs) if name == "lhs" else (rhs, lhs)
        derivative = getattr(COMBINES[forward], f"d_{name}")
        if isinstance(derivative, ByFunctor):
            if mask.message.lhs.data is None:
                mask = BackwardMask(_detached(Message(forward, lhs, rhs)))
            mask, derivative = BackwardMask(mask.message, mask.extreme, name), AsMessage("copy")
        combine, finish = derivative
        message = Message(combine, self.upstream, ABSENT if combine == "copy" else other, weight)
        total = self.sum(message, mask, own.by, size, epilogue)
        return total if finish is None else finish(total, own.data)

    def sum(
        self, message: Message, mask: BackwardMask, onto: int, size: torch.Size, epilogue: Epilogue
    ) -> Tensor:
        """Of `message`, into the gradient of an operand of that `size`, which is read by `onto`."""
        adj, shape = self.adj, self.shape
        broadcasts = size[1:] != (*shape,)
        if onto != EDGE:
            message, mask = message.swapped(onto), mask.swapped(onto)
            total = spmm(adj.by(onto), message, "sum", epilogue, shape=shape, mask=mask)
        elif not broadcasts or message.weight.data is not None:
            total = sddmm(adj, message, shape=shape, mask=mask)
        else:  # a dot product with ones sums over an axis without building every edge's message
            if size[-1] == shape[-1]:
                shape, message = shape[::-1], _transposed(message)
                mask = BackwardMask(_transposed(mask.message), _mT(mask.extreme), mask.derivative)
            like = message.lhs.data
            ones = Operand(like.new_ones(shape).expand(adj.num_edges, *shape), EDGE)
            dots = sddmm(adj, message, ones, shape=shape, mask=mask)
            return (dots.sum(1) if size[1:] == (1, 1) else dots).to(like.dtype).view(size)
        return total.sum_to_size(size) if broadcasts else total

    def square_gradients(self, needs: Needs, of_lhs: Epilogue) -> ByName:
        """With the squared combine: that of a sum or a product is a message of the squares."""
        name, lhs, rhs, weight = self.message
        squares = [op if op.data is None else Operand(op.data.square(), op.by) for op in (lhs, rhs)]
        squared = Message("add" if name == "sub" else name, squares[0], squares[1], weight)
        found = self._replace(message=squared).gradients(needs, of_lhs)
        for key, operand in ((_LHS, lhs), (_RHS, rhs)):
            if key in needs:
                found[key] = 2 * operand.data * found[key]
        if name in ("add", "sub"):
            cross = self._replace(message=Message("mul", lhs, rhs, weight)).gradients(needs, of_lhs)
            twice = 2 if name == "add" else -2
            found = {key: found[key].add(cross[key], alpha=twice) for key in found}
        return found


def _mT(operand: Operand) -> Operand:
    return operand if operand.data is None else Operand(operand.data.mT, operand.by)


def _transposed(message: Message) -> Message:
    return Message(message.combine, _mT(message.lhs), _mT(message.rhs), message.weight)


def _detached(message: Message) -> Message:
    operands = [op if op.data is None else Operand(op.data.detach(), op.by) for op in message[1:]]
    return Message(message.combine, *operands)


def _needs_reference(name: str, grad: Tensor) -> bool:
    """For a combine that is `CURVED`."""
    if found := torch.is_grad_enabled() or modes.is_transformed() or not modes.has_storage(grad):
        fall_back(name, "second and batched derivatives of this combine run on plain torch")
    return found


def _sum_backward(call: SpMM, grad: Tensor, needs: Needs, shares: Sequence[Tensor]) -> ByName:
    (combine, lhs, rhs, weight), (scale, addend, eps) = call.message, call.epilogue
    found: ByName = {}
    of_lhs = Epilogue()
    if _EPS in needs:
        found[_EPS] = (grad * addend).sum().view(1)
    if call.addend_is_lhs and _ADDEND in needs:
        found[_ADDEND], of_lhs = None, Epilogue(None, grad, eps)
    elif _ADDEND in needs:
        total = grad if len(needs[_ADDEND]) == 2 else column_sums(grad)
        found[_ADDEND] = total if eps is None else (1 + eps) * total
    if shares:
        scale = shares[0].detach() if scale is None else scale * shares[0].detach()

    # Transposed, a weight for each source scales the rows, and the rows' scale is a weight.
    if combine == "copy":
        if weight.by == lhs.by != EDGE and grad.dim() == 2 and _WEIGHT not in needs:
            weight, of_lhs = ABSENT, Epilogue(weight.data, of_lhs.addend, of_lhs.eps)
        if scale is not None and weight.data is None:
            weight, scale = Operand(scale if grad.dim() == 2 else scale[:, None], TARGET), None
    if scale is not None:
        grad = (grad * scale.view(-1, *[1] * (grad.dim() - 1))).to(grad.dtype)
    is_copy = combine == "copy" and lhs.by == SOURCE and call.mask.message.lhs.data is None
    if is_copy and _LHS in needs and _WEIGHT not in needs and needs[_LHS][1:] == grad.shape[1:]:
        # What `_Scalar` would find, in half the time: most layers' backward is only this.
        weight = weight if weight.by == EDGE else weight.swapped(SOURCE)
        message = Message("copy", Operand(grad, SOURCE), weight=weight)
        found[_LHS] = SpMM(call.adj.T, message, call.shape, "sum", of_lhs).run()[0]
        return found
    message = Message(combine, lhs, rhs, weight)
    scalar = _Scalar(call.adj, call.shape, message, Operand(grad, TARGET), call.mask)
    return found | scalar.gradients(needs, of_lhs)


def _spmm_backward(call: SpMM, grads: Sequence[Any], needs: Needs, outs: Sequence[Any]) -> ByName:
    name = call.message.combine
    if name in CURVED and grads[0] is not None and _needs_reference(name, grads[0]):
        return call.gradients_by_reference(grads[0], needs)
    if grads[0] is not None and call.reduce in ("sum", "mean"):
        return _sum_backward(call, grads[0], needs, outs)
    found: ByName = dict.fromkeys(needs)
    for k, statistic in enumerate(MOMENTS if call.reduce == "moments" else [call.reduce]):
        if (grad := grads[k]) is None:
            continue
        mask = call.mask
        if statistic in ("min", "max"):
            mask = BackwardMask(_detached(call.message), Operand(outs[k].detach(), TARGET))
            grad = (grad / outs[1].detach()).to(grad.dtype) if call.split_ties else grad
        scalar = _Scalar(call.adj, call.shape, call.message, Operand(grad, TARGET), mask)
        derive = scalar.square_gradients if statistic == "squares" else scalar.gradients
        for key, term in derive(needs, Epilogue()).items():
            found[key] = term if found[key] is None else found[key] + term
    return found


def _sddmm_backward(call: SDDMM, grads: Sequence[Any], needs: Needs, _: Sequence[Any]) -> ByName:
    message, upstream, dot = call.message, Operand(grads[0], EDGE), call.dot
    if message.combine in CURVED and _needs_reference(message.combine, grads[0]):
        return call.gradients_by_reference(grads[0], needs)
    if dot.data is not None:
        message, upstream = Message(message.combine, message.lhs, message.rhs, upstream), dot
    scalar = _Scalar(call.adj, call.shape, message, upstream, call.mask)
    found = scalar.gradients(needs, Epilogue())
    if "dot.data" in needs:
        found["dot.data"] = scalar.sum(message, call.mask, dot.by, needs["dot.data"], Epilogue())
    return found


SpMM.backward, SDDMM.backward = _spmm_backward, _sddmm_backward  # type: ignore[assignment]
