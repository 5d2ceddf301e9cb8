"""What the modes that follow a step need to know of torch's ops."""

import functools
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor
from torch.multiprocessing.reductions import StorageWeakRef
from torch.utils._python_dispatch import TorchDispatchMode

from gnnlayers._backend import modes

aten = torch.ops.aten
unobserved = modes.unobserved

READS_VALUE = "reads a tensor's value on the host"
DATA_SHAPE = "has a shape that depends on the data"

Op = Any
Named = dict[str, Any]  # an op's arguments, without those that have their defaults


def mapped(function: Callable[[Any], Any], kind: type, value: Any) -> Any:
    """`value` with `function` applied to each `kind` in its lists and dicts."""
    if isinstance(value, kind):
        return function(value)
    if isinstance(value, dict):
        return {name: mapped(function, kind, item) for name, item in value.items()}
    if isinstance(value, list | tuple):
        return [mapped(function, kind, item) for item in value]
    return value


def leaves(kind: Any, value: Any) -> Iterator[Any]:
    """Each `kind` in its lists and dicts."""
    if isinstance(value, list | tuple | dict):
        for item in value.values() if isinstance(value, dict) else value:
            yield from leaves(kind, item)
    elif isinstance(value, kind):
        yield value


def hashable(value: Any) -> Any:
    """Equal for equal arguments of a call."""
    if isinstance(value, list | tuple | dict):
        return tuple(map(hashable, value.items() if isinstance(value, dict) else value))
    return id(value) if isinstance(value, Tensor) else (type(value), repr(value))


class _Memory(StorageWeakRef):
    """Unlike its base, it can be compared with None."""

    __hash__ = StorageWeakRef.__hash__

    def __eq__(self, other: object) -> bool:
        return isinstance(other, _Memory) and self.cdata == other.cdata


def memory_of(tensor: Tensor) -> _Memory | None:
    """Equal for a tensor and its views, and for no other, even after they are freed."""
    is_plain = tensor.layout == torch.strided and type(tensor) in (Tensor, torch.nn.Parameter)
    return _Memory(tensor.untyped_storage()) if is_plain else None


def place_of(tensor: Tensor) -> tuple[Any, ...]:
    """Equal for views that have the same elements."""
    return memory_of(tensor), tensor.storage_offset(), tensor.shape, tensor.stride(), tensor.dtype


@functools.cache
def parameters(op: Op) -> dict[str, Any]:
    return {parameter.name: parameter for parameter in op._schema.arguments}


def argument(op: Op, named: Named, name: str) -> Any:
    """With its default; None if the op has no such parameter."""
    if name in named or name not in parameters(op):
        return named.get(name)
    return parameters(op)[name].default_value


def written(op: Op, named: Named) -> list[Any]:
    """The arguments whose values the op changes."""
    if torch.Tag.inplace_view in op.tags and op.overloadpacket is not aten.resize_:
        return []
    # The schemas of batch norms do not say so.
    updates = "momentum" in parameters(op) or "exponential_average_factor" in parameters(op)
    statistics = ("running_mean", "running_var") if updates and named.get("training", True) else ()
    return [
        named.get(name)
        for name, parameter in parameters(op).items()
        if name in statistics or (parameter.alias_info and parameter.alias_info.is_write)
    ]


def is_random(op: Op, named: Named) -> bool:
    seeded = any(value is not None for name, value in named.items() if name.endswith("seed"))
    return seeded or torch.Tag.nondeterministic_seeded in op.tags


def is_unwritten(op: Op) -> bool:
    """Whether the result is whatever its memory held."""
    return op.__name__.startswith(("empty", "new_empty"))


def why_host(op: Op, named: Named) -> str | None:
    """How the op makes the host look at a tensor's values, if it does."""
    if torch.Tag.data_dependent_output in op.tags:
        return READS_VALUE
    known = op is aten.index.Tensor or named.get("output_size") is not None
    if torch.Tag.dynamic_output_shape in op.tags and not known:
        return DATA_SHAPE
    return None


@functools.cache
def _is_composite(op: Op) -> bool:
    has = functools.partial(torch._C._dispatch_has_kernel_for_dispatch_key, op.name())
    own = "CPU", "CUDA", "CompositeExplicitAutograd", "CompositeExplicitAutogradNonFunctional"
    return has("CompositeImplicitAutograd") and not any(map(has, own))


class Mode(TorchDispatchMode):
    """Sees the same ops with autograd and without it, and their arguments by name."""

    replays = True  # for `modes.is_replayed`

    def on_op(self, op: Op, named: Named) -> Any:
        raise NotImplementedError

    def __torch_dispatch__(self, op: Op, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        # Autograd detaches as its reference counts dictate.
        if op is aten.detach.default or op.namespace in ("prim", "profiler"):
            return op(*args, **kwargs)
        if _is_composite(op):
            with self:
                return op._op_dk(torch._C.DispatchKey.CompositeImplicitAutograd, *args, **kwargs)
        op = aten.zeros.default if op is aten._efficientzerotensor.default else op
        return self.on_op(op, dict(zip(parameters(op), args, strict=False)) | kwargs)
