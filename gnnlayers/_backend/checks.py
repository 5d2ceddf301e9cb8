"""Checks of the arguments of ops and layers, whose errors name them; and autocast."""

import operator
from collections.abc import Collection, Sequence
from typing import Any

import torch
from torch import Tensor

from gnnlayers._backend import modes
from gnnlayers._backend.tensors import FLOATS, cast, plain_index

INTEGERS = (torch.int64, torch.int32, torch.int16, torch.int8, torch.uint8)

_SYNONYMS = {"sum": "add", "add": "sum"}


def check_tensor(name: str, value: Any, device: torch.device | None = None) -> None:
    if not isinstance(value, Tensor):
        raise TypeError(f"{name} must be a tensor, got {type(value).__name__}")
    if value.layout != torch.strided:
        raise ValueError(f"{name} must be a dense tensor, got {value.layout}")
    if device is not None and value.device != device:
        raise ValueError(f"{name} must be on {device} like the other arguments, got {value.device}")


def check_shape(name: str, value: Tensor, shape: Sequence[int | None]) -> None:
    """None in `shape` allows any size."""
    sizes = value.shape
    fits = len(sizes) == len(shape)
    for size, wanted in zip(sizes, shape):  # noqa: B905
        if wanted is not None and wanted != size:
            fits = False
    if not fits:
        expected = ", ".join(["*" if size is None else str(size) for size in shape])
        raise ValueError(f"{name} must have shape [{expected}], got {list(value.shape)}")


def check_index(
    name: str, value: Any, shape: Sequence[int | None], device: torch.device | None = None
) -> None:
    """Of an integer argument that goes to the cache, which has to see the caller's own object."""
    check_tensor(name, value, device)
    if value.dtype not in INTEGERS:
        raise ValueError(f"{name} must hold integers, got {value.dtype}")
    check_shape(name, value, shape)


def as_index(
    name: str, value: Any, shape: Sequence[int | None], device: torch.device | None = None
) -> Tensor:
    """An integer argument as a plain tensor."""
    check_index(name, value, shape, device)
    return plain_index(value)


def as_count(name: str, value: Any) -> Any:
    if not isinstance(value, (int, torch.SymInt)) and not modes.is_jit_traced():
        try:
            value = operator.index(value)
        except TypeError:
            raise TypeError(f"{name} must be an integer, got {value!r}") from None
    if value < 0:
        raise ValueError(f"{name} must not be negative, got {value}")
    return value


def _autocast_dtype(device: torch.device) -> torch.dtype | None:
    """The type that matrix products run in under autocast; None outside of it."""
    kind = device.type
    known = kind in ("cpu", "cuda") or torch.amp.is_autocast_available(kind)
    return torch.get_autocast_dtype(kind) if known and torch.is_autocast_enabled(kind) else None


def _product_dtype(tensor: Tensor) -> torch.dtype:
    dtype = _autocast_dtype(tensor.device)
    return tensor.dtype if dtype is None or tensor.dtype == torch.float64 else dtype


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
