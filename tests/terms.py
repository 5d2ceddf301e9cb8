"""The absolute sum of each element's terms, which is what its rounding error is a share of.

In `100 - 99`, the result is 1 and the terms are 199. Inside `with tracking():` every op that a
formula runs, backward too, also runs on such sums, and `terms_of` then gives them for its results.
"""

import weakref

import torch
from torch._decomp import decomposition_table
from torch.utils._python_dispatch import TorchDispatchMode

# By storage and in its layout, so that views and edits in place need no rules.
_shadows = weakref.WeakKeyDictionary()

# Each element of their results is a sum of products, so they serve for absolute values as they are.
_SUMS = """add mul sum mean cumsum mm bmm addmm mv dot index index_select gather embedding
    index_add scatter_add scatter index_put _index_put_impl index_copy embedding_dense_backward cat
    stack clone _to_copy copy where masked_fill fill zero repeat roll flip constant_pad_nd
    select_backward slice_backward _unsafe_view unsafe_split relu"""
_SUMS = set(_SUMS.split())
_LARGEST = {"min": "max", "amin": "amax"}  # an extreme has at most its group's largest terms
_STEP = 1e-7


def _is_real(value):
    return torch.is_tensor(value) and value.is_floating_point() and value.layout == torch.strided


def _shadow(tensor):
    storage = tensor.untyped_storage()
    if storage not in _shadows:
        _shadows[storage] = tensor.new_empty(0).set_(storage).abs()
    return _shadows[storage].as_strided(tensor.shape, tensor.stride(), tensor.storage_offset())


def terms_of(tensor):
    """An element that was not tracked counts as its own only term."""
    tracked = _is_real(tensor) and tensor.untyped_storage() in _shadows
    return _shadow(tensor) if tracked else tensor.detach().abs()


def _absolute(value):
    if isinstance(value, list | tuple):
        return [_absolute(item) for item in value]
    return terms_of(value) if _is_real(value) else abs(value) if type(value) is float else value


def _listed(value):
    return value if isinstance(value, list | tuple) else [value]


def _note(result, terms):
    alike = (terms.dtype, terms.shape, terms.stride()) == (
        result.dtype,
        result.shape,
        result.stride(),
    )
    storage = result.untyped_storage()
    if alike and storage.nbytes() == terms.untyped_storage().nbytes() == result.nbytes:
        _shadows[storage] = terms
    else:
        _shadow(result).copy_(terms)


def _through_slopes(op, args, kwargs):
    """Of an elementwise function: each argument's terms, times the slope by that argument."""
    wide = [arg.double() if _is_real(arg) else arg for arg in args]
    out, total = op(*wide, **kwargs), 0
    for i, arg in enumerate(args):
        if _is_real(arg):
            moved = [*wide[:i], wide[i] + _STEP * terms_of(arg).double(), *wide[i + 1 :]]
            total = total + (op(*moved, **kwargs) - out).abs().nan_to_num(0) / _STEP
    return out.abs().maximum(total + torch.zeros_like(out))


def _terms(op, args, kwargs):
    """Of the op's results, in new memory. None if it has no rule."""
    name = op.overloadpacket.__name__.removesuffix("_")
    if name in ("sub", "neg"):
        return sum(abs(_absolute(arg)) for arg in args)
    if name == "_segment_reduce_backward":  # which is linear in the gradient alone
        return op(terms_of(args[0]), *args[1:], **kwargs)
    if name in _SUMS or name in ("amin", "amax", "scatter_reduce", "segment_reduce"):
        first, *rest = [_LARGEST.get(a, a) if isinstance(a, str) else a for a in _absolute(args)]
        first = first.clone() if op._schema.is_mutable or "unsafe" in name else first
        return (torch.amax if name == "amin" else op)(first, *rest, **kwargs)
    if torch.Tag.pointwise in op.tags or name in ("leaky_relu_backward", "gelu_backward"):
        pure = getattr(torch.ops.aten, name) if op._schema.is_mutable else op
        return _through_slopes(pure, args, kwargs)
    return None


def _layer_norm(x, shape, weight, bias, eps):
    mean = x.mean(-1, keepdim=True)
    scale = ((x - mean).square().mean(-1, keepdim=True) + eps).rsqrt()
    return (x - mean) * scale * weight + bias, mean, scale


_MADE_OF_OTHERS = {**decomposition_table, torch.ops.aten.native_layer_norm.default: _layer_norm}


class tracking(TorchDispatchMode):
    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        kwargs, name = kwargs or {}, op.overloadpacket.__name__
        reads = any(_is_real(item) for arg in args for item in _listed(arg))
        if op.is_view or not reads or name.startswith("new_") or name.endswith("_like"):
            return op(*args, **kwargs)
        terms = _terms(op, args, kwargs) if op._schema.is_mutable else None  # before they change
        out = op(*args, **kwargs) if terms is not None or not op._schema.is_mutable else args[0]
        if not any(map(_is_real, _listed(out))):
            return out
        if terms is None and (terms := _terms(op, args, kwargs)) is None:
            if op not in _MADE_OF_OTHERS:
                raise NotImplementedError(f"tests/terms.py has no rule for {op}")
            with self:
                return _MADE_OF_OTHERS[op](*args, **kwargs)
        for result, found in zip(_listed(out), _listed(terms), strict=True):
            if _is_real(result) and result.numel():
                _note(result, found)
        return out
