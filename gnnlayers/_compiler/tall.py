"""The mode for the rest of a layer's `forward`, which mostly is linear maps of nodes and edges."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn import functional
from torch.overrides import TorchFunctionMode

from gnnlayers._backend import modes, wants_gradient
from gnnlayers._compiler.dense import FASTER
from gnnlayers._compiler.joint import Joint, Term
from gnnlayers._primitives import MANY_ROWS


def is_tall(value: Any) -> bool:
    return (
        isinstance(value, Tensor) and len(shape := value.shape) > 1 and max(shape[:2]) >= MANY_ROWS
    )


class _Slice(NamedTuple):
    view: Tensor
    whole: Tensor
    index: Any
    history: Any  # of the view, which an edit of either tensor changes


def _slice_of(whole: Any, index: Any, view: Tensor) -> _Slice | None:
    items = index if type(index) is tuple else (index,)
    is_basic = all(item is ... or type(item) in (int, slice) for item in items)
    is_tracked = type(whole) is Tensor and wants_gradient(whole)
    return _Slice(view, whole, index, view.grad_fn) if is_basic and is_tracked else None


def tower_of(index: Any) -> int | None:
    """The k of `x[:, k]`."""
    match index:
        case tuple([slice(start=None, stop=None, step=None), int(tower)]):
            return tower
    return None


def _assembled(shape: torch.Size, terms: list[Term], _: Sequence[Tensor]) -> list[Tensor]:
    towers = {tower_of(term.key): term.grad for term in terms}
    if len(terms) == shape[1] and towers.keys() == {*range(shape[1])}:
        return [torch.stack([towers[k] for k in range(shape[1])], 1)]
    out = terms[0].grad.new_zeros(shape)
    for term in terms:
        out[term.key].add_(term.grad)
    return [out]


class TallOps(TorchFunctionMode):
    """`is_watched` says whether anything may ask for the gradient of a tensor inside the layer."""

    def __init__(self, is_watched: Callable[[], bool]) -> None:
        super().__init__()
        self._hooks, self._is_watched = modes.saved_tensors_hooks(), is_watched
        self._slice: _Slice | None = None  # the last one
        self._joints: dict[tuple[int, int], tuple[Tensor, Joint]] = {}  # of the last whole

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is Tensor.__getitem__:
            view = func(*args)
            self._slice = _slice_of(args[0], args[1], view) if is_tall(view) else None
            return view
        # A checkpoint in the layer runs its part again without this mode, and expects the same ops.
        if func in FASTER and modes.saved_tensors_hooks() == self._hooks:
            if func is functional.linear and args and self._slice is not None:
                args, self._slice = (self._joined(args[0], self._slice), *args[1:]), None
            func = FASTER[func]
        return func(*args, **kwargs or {})

    def _joined(self, x: Any, last: _Slice) -> Any:
        """Towers that each map a slice, as in `lin(x[:, k])`, share one gradient of the whole."""
        is_slice = x is last.view and x.grad_fn is last.history and torch.is_grad_enabled()
        if not (is_slice and modes.is_eager()) or self._is_watched():
            return x
        whole = last.whole
        if (key := (id(whole), whole._version)) not in self._joints:
            self._joints = {key: (whole, Joint([whole], partial(_assembled, whole.shape), False))}
        return self._joints[key][1].adopt(x.detach(), last.index)
