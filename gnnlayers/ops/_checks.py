"""Checks of floating-point arguments, and autocast."""

from collections.abc import Collection, Sequence
from typing import Any

import torch
from torch import Tensor

from gnnlayers._backend import modes
from gnnlayers._backend.kernels import FLOATS
from gnnlayers.graph._checks import check_shape, check_tensor

_SYNONYMS = {"sum": "add", "add": "sum"}


def _autocast_dtype(device: torch.device) -> torch.dtype | None:
    """The type that matrix products run in under autocast; None outside of it."""
    kind = device.type
    known = kind in ("cpu", "cuda") or torch.amp.is_autocast_available(kind)
    return torch.get_autocast_dtype(kind) if known and torch.is_autocast_enabled(kind) else None


def _product_dtype(tensor: Tensor) -> torch.dtype:
    dtype = _autocast_dtype(tensor.device)
    return tensor.dtype if dtype is None or tensor.dtype == torch.float64 else dtype


def cast(tensor: Tensor, dtype: torch.dtype) -> Tensor:
    """`tensor.to(dtype)`, whose dispatch a small graph's call cannot spare when it does nothing."""
    return tensor if tensor.dtype == dtype else tensor.to(dtype)


def autocast(tensor: Tensor) -> Tensor:
    """The tensor as it enters a matrix product."""
    if not modes.any_autocast():
        return tensor
    return cast(tensor, _product_dtype(tensor))


def check_float(
    name: str, value: Any, shape: Sequence[int | None] | None, device: torch.device | None = None
) -> None:
    check_tensor(name, value, device)
    if value.dtype not in FLOATS:
        raise ValueError(f"{name} must be float16, bfloat16, float32 or float64, got {value.dtype}")
    if shape is not None:
        check_shape(name, value, shape)


def check_factor(
    name: str, value: Any, shape: Sequence[int | None] | None, like: Tensor | None
) -> None:
    """Checks an operand that is to meet `like` in a product or a message."""
    # The usual operand is passed without further calls, which a small graph's would feel.
    usual = type(value) in modes.PLAIN and value.layout == torch.strided and value.dtype in FLOATS
    if not (usual and (like is None or (value.dtype, value.device) == (like.dtype, like.device))):
        check_float(name, value, shape, None if like is None else like.device)
        if like is not None and _product_dtype(value) != _product_dtype(like):
            raise ValueError(
                f"{name} must be {like.dtype} like the other operand, got {value.dtype}"
            )
    if shape is not None:
        check_shape(name, value, shape)


def as_factor(
    name: str, value: Any, shape: Sequence[int | None], like: Tensor | None = None
) -> Tensor:
    check_factor(name, value, shape, like)
    return autocast(value) if modes.any_autocast() else value


def as_rows(name: str, value: Any, rows: int | None = None, like: Tensor | None = None) -> Tensor:
    """Checks a floating-point tensor [rows, *]."""
    check_factor(name, value, None, like)
    if value.dim() == 0:
        raise ValueError(f"{name} must have a first axis, got a scalar")
    if rows is not None and value.shape[0] != rows:
        check_shape(name, value, (rows, *value.shape[1:]))
    return value


def as_choice(name: str, value: Any, choices: Collection[str]) -> str:
    """One of the choices. Libraries differ in whether they say sum or add, so both are taken."""
    if isinstance(value, str):
        for spelling in (value, _SYNONYMS.get(value, value)):
            if spelling in choices:
                return spelling
    raise ValueError(f"{name} must be one of {', '.join(choices)}, got {value!r}")
