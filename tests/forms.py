"""One tensor's values in the forms that torch can hold them in."""

import torch
from torch.utils._pytree import tree_map_only


class Tagged(torch.Tensor):
    """A subclass that changes nothing."""


class Halved(torch.Tensor):
    """Holds half of its values and knows only torch's own ops, as a quantized tensor does."""

    @staticmethod
    def __new__(cls, held):
        options = {"strides": held.stride(), "dtype": held.dtype, "device": held.device}
        self = torch.Tensor._make_wrapper_subclass(cls, held.shape, **options)
        self.held = held
        return self

    @staticmethod
    def of(values):
        return Halved(values / 2 if values.is_floating_point() else values.clone())

    def whole(self):
        return self.held * 2 if self.held.is_floating_point() else self.held

    @classmethod
    def __torch_dispatch__(cls, op, types, args=(), kwargs=None):
        if op.namespace not in ("aten", "prim"):
            raise NotImplementedError(f"Halved has no {op}")
        if op.is_view:
            return tree_map_only(torch.Tensor, cls, op(args[0].held, *args[1:], **(kwargs or {})))
        given, named = tree_map_only(cls, cls.whole, (args, kwargs or {}))
        out = op(*given, **named)
        if not op._schema.is_mutable:
            return tree_map_only(torch.Tensor, cls.of, out)
        if isinstance(args[0], cls):
            args[0].held.copy_(cls.of(out).held)
        return args[0]


def _shifted(tensor):
    return torch.cat([tensor.new_zeros(1), tensor.flatten()])[1:].view(tensor.shape)


def _zeros(tensor):
    return torch._efficientzerotensor(tensor.shape, dtype=tensor.dtype, device=tensor.device)


# All keep the values, but for "expanded" and "zero".
FORMS = {
    "plain": torch.clone,
    "transposed": lambda t: t.transpose(0, -1).contiguous().transpose(0, -1),
    "shifted": _shifted,
    "expanded": lambda t: t[:1].expand_as(t),
    "negated": lambda t: (-t)._neg_view(),
    "conjugated": lambda t: torch.complex(t, -t).conj().imag,
    "zero": _zeros,
    "sparse": lambda t: t.to_sparse(),
    "tagged": lambda t: t.as_subclass(Tagged),
    "halved": Halved.of,
}
FALL_BACK = ("halved",)


def plain(tensor):
    """Its values, in memory of their own."""
    if isinstance(tensor, Halved):
        return tensor.whole()
    tensor = tensor.as_tensor() if hasattr(tensor, "as_tensor") else tensor.detach().to_dense()
    return tensor.as_subclass(torch.Tensor).clone().resolve_conj()
