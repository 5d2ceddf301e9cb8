"""Gathers and scatters. An index counts live rows, so it is right where the padding comes last."""

from typing import Any

import torch
from torch import Tensor

from gnnlayers._backend import FLOATS
from gnnlayers._capture.axes import Axis
from gnnlayers._capture.refusal import Refusal
from gnnlayers._capture.rules.selections import selected
from gnnlayers._capture.rules.table import MIXES_ROWS, PaddedCall, rule
from gnnlayers._primitives import LARGEST_TABLE, scatter, table_sum
from gnnlayers.graph import CSR


def _safe(call: PaddedCall, name: str = "index", of: str = "self", **options: bool) -> Tensor:
    dim = 0 if call["dim"] is None else call["dim"]
    target = call[of].shape[dim], call.axes(of)[dim]
    return call.padding.index(call[name], call.axes(name), *target, **options)


def _check_aligned(call: PaddedCall, *names: str) -> None:
    """Torch lets an index be smaller than the tensor in the dims that it does not index."""
    own = call.axes("index")
    for name in names:
        for dim, axis in enumerate(call.axes(name)):
            if axis != own[dim] and (dim != call.dim() or name != "self"):
                raise Refusal(MIXES_ROWS)


def _as_vector(index: Tensor, dim: int, like: Tensor) -> Tensor | None:
    """An index that PyG has broadcast over all other dims of `like`."""
    for other, size in enumerate(index.shape):
        if other != dim and (
            size != like.shape[other] or not size or size > 1 <= index.stride(other)
        ):
            return None
    return index[tuple(slice(None) if other == dim else 0 for other in range(index.dim()))]


@rule("index_select")
def index_select(call: PaddedCall) -> Tensor:
    is_plain = not any(call.axes("index")) and not call.axes("self")[call["dim"]]
    return call.run() if is_plain else call.run(index=_safe(call))


@rule("embedding")
def embedding(call: PaddedCall) -> Tensor:
    return call.run(indices=_safe(call, "indices", "weight"))


@rule("gather")
def gather(call: PaddedCall) -> Tensor:
    _check_aligned(call, "self")
    index = _safe(call)
    if (vector := _as_vector(index, call.dim(), call["self"])) is not None:
        return call["self"].index_select(call["dim"], vector)
    return call.run(index=index)


def _add_rows(call: PaddedCall, dim: int, index: Tensor, rows: Tensor) -> Tensor:
    """By our SpMM, which skips an index of -1, and whose sums are repeatable."""
    out = call["self"]
    total = scatter(CSR.of_index(index, out.shape[dim]), rows.movedim(dim, 0)).movedim(0, dim)
    return out.add_(total) if call.in_place else out + total


def _with_spare_rows(call: PaddedCall, dims: list[int], **changed: Any) -> Tensor:
    """Runs the op with one more row along each of these dims, which takes all the padding."""
    out = grown = call["self"]
    for dim in dims:
        grown = torch.cat(
            [grown, grown.new_zeros(*grown.shape[:dim], 1, *grown.shape[dim + 1 :])], dim
        )
    grown = call.run(self=grown, **changed)[tuple(map(slice, out.shape))]
    return out.copy_(grown) if call.in_place else grown.clone()


@rule("scatter scatter_add scatter_reduce index_add index_reduce index_copy index_fill")
def scatter_(call: PaddedCall) -> Tensor:
    name, dim, out = call.op.overloadpacket.__name__.removesuffix("_"), call.dim(), call["self"]
    by_element, wraps = name.startswith("scatter"), name == "index_fill"
    if by_element:
        _check_aligned(call, "self", *["src"] * (call["src"] is not None))
    if not (call.axes("index") or [()])[dim if by_element else 0]:
        return call.run(index=_safe(call, wraps=wraps))
    index, rows = _safe(call, drops=True, wraps=wraps), call["src" if by_element else "source"]
    vector = _as_vector(index, dim, out) if by_element else index
    is_sum = name.endswith("_add") or (call["reduce"] == "sum" and call["include_self"])
    has_rows = is_sum and (not by_element or rows.shape == index.shape)
    if has_rows and vector is not None and out.dtype in FLOATS and call["alpha"] in (None, 1):
        return _add_rows(call, dim, vector, rows)
    spare = (index if vector is None else vector).long() % (out.shape[dim] + 1)
    if by_element and vector is not None:
        spare = spare.view(-1, *[1] * (out.dim() - 1 - dim)).expand(index.shape)
    return _with_spare_rows(call, [dim], index=spare)


@rule("embedding_dense_backward", sized="num_weights", always=True)
def embedding_backward(call: PaddedCall) -> Tensor:
    grad, entries = call["grad_output"], call["num_weights"]
    axes, target = call.axes("indices"), call.padding.axes.of(*call.pair("num_weights"))
    if call["scale_grad_by_freq"] or (entries > LARGEST_TABLE and not call.is_padded()):
        if call.is_padded():
            raise Refusal(MIXES_ROWS)
        return call.run()
    index = call.padding.index(call["indices"], axes, entries, target, drops=True).reshape(-1)
    if call["padding_idx"] >= 0:
        index = index.masked_fill(index == call["padding_idx"], -1)
    rows = grad.reshape(len(index), grad.shape[-1])
    if entries <= LARGEST_TABLE:
        return table_sum(rows, index, entries).to(grad.dtype)
    return scatter(CSR.of_index(index, entries), rows)


def _is_mask(index: Tensor | None) -> bool:
    return index is not None and index.dtype in (torch.bool, torch.uint8)


def _indices(call: PaddedCall, **options: bool) -> tuple[list[Any], list[int]]:
    """One for each dim, and the dims whose index is padded."""
    found: list[Any] = []
    padded, targets, shape = [], call.axes("self"), call["self"].shape
    for item, index in enumerate(call["indices"]):
        axes: list[Axis] = [] if index is None else call.axes("indices", item)
        if _is_mask(index):
            positions, axis = selected(call, index, axes)
            for along in positions:  # which count the padding too, and so have no target
                if axis:
                    padded.append(len(found))
                    along = call.padding.index(along, [axis], shape[len(found)], (), **options)
                found.append(along)
        elif index is not None and (any(axes) or targets[len(found)]):
            padded += [len(found)] * any(axes)
            target = shape[len(found)], targets[len(found)]
            index = index.to(call.padding.device)
            found.append(call.padding.index(index, axes, *target, wraps=True, **options))
        else:
            found.append(index if index is None else index.to(call["self"].device))
    return found, padded


@rule("index _unsafe_index", always=True)
def index(call: PaddedCall) -> Tensor:
    return call.run(indices=_indices(call)[0])


@rule("index_put _index_put_impl _unsafe_index_put", always=True)
def index_put(call: PaddedCall) -> Tensor:
    out, values, (first, *others) = call["self"], call["values"], call["indices"]
    if _is_mask(first) and not others and values.numel() == 1 and not call["accumulate"]:
        mask = first.view(*first.shape, *[1] * (out.dim() - first.dim()))
        chosen = torch.where(mask, values.view(()), out)
        return out.copy_(chosen) if call.in_place else chosen
    indices, padded = _indices(call, drops=True)
    values = values.to(out.device)
    if not padded:
        return call.run(indices=indices, values=values)
    dim = len(indices) - 1
    is_rows = all(index is None for index in indices[:dim]) and indices[dim].dim() == 1
    if call["accumulate"] and is_rows and out.dtype in FLOATS:
        rows = values.expand(*out.shape[:dim], len(indices[dim]), *out.shape[dim + 1 :])
        return _add_rows(call, dim, indices[dim], rows)
    if call["accumulate"] and all(index is None or _is_mask(index) for index in call["indices"]):
        # A mask names no row twice, which spares the sort that accumulating takes.
        sums = torch.ops.aten.index(out, _indices(call)[0]) + values
        return _with_spare_rows(call, padded, indices=indices, values=sums, accumulate=False)
    return _with_spare_rows(call, padded, indices=indices, values=values)
