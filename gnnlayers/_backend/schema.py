"""Takes a primitive's nested fields apart, for autograd and for an op's schema, and joins them.

A field is a tensor, a scalar, a named tuple of such fields, or a `CSR`. One field may be a list of
tensors, or of named tuples of tensors. A tensor's name is its path, as in "message.lhs.data"; in
the list it is (number, field). As in `dataclasses`, the functions are generated, since a walk over
the fields at each call would take longer than a small graph's kernel.
"""

import functools
import typing
from collections.abc import Callable, Sequence
from types import NoneType, UnionType
from typing import Any

import torch
from torch import Tensor

# A tensor or None, where other fields say which, and so the type checker cannot know.
OptTensor = Any

_SCALARS = {
    int: "SymInt",
    int | None: "SymInt?",
    Sequence[int]: "SymInt[]",
    Sequence[str]: "str[]",
    bool: "bool",
    float: "float",
    str: "str",
    torch.device: "Device",
}

_TEMPLATE = """
def split(primitive):
    return [{tensor_paths}], [{constant_paths}]
def join(tensors, constants):
    [{tensor_names}], [{constant_names}] = tensors, constants
    return {built}
def to_arguments(primitive):
    return [{arguments}]
def from_arguments({parameters}):
    {unflatten}
    return {built}
"""


class Schema:
    split: Callable[[Any], tuple[list[Any], list[Any]]]  # into its tensors, and all else
    join: Callable[[Sequence[Any], Sequence[Any]], Any]
    to_arguments: Callable[[Any], list[Any]]  # of the op
    from_arguments: Callable[..., Any]

    def __init__(self, kind: type) -> None:
        self._scope: dict[str, Any] = {"new": tuple.__new__}
        self._tensors: dict[str, str] = {}  # each one's variable, and its path
        self._constants: dict[str, str] = {}
        self._listed: dict[str, str] = {}
        self._item_fields: Sequence[str] = ()
        self._parameters: list[str] = []
        self._arguments: list[str] = []
        self._unflatten: list[str] = []
        built = self._add(kind, "primitive")
        tensors = self._tensors | self._listed
        source = _TEMPLATE.format(
            tensor_paths=", ".join(tensors.values()),
            tensor_names=", ".join(tensors),
            constant_paths=", ".join(self._constants.values()),
            constant_names=", ".join(self._constants),
            arguments=", ".join(self._arguments),
            parameters=", ".join(parameter.split()[1] for parameter in self._parameters),
            unflatten="; ".join(self._unflatten),
            built=built,
        )
        exec(source, self._scope)
        for name in Schema.__annotations__:
            setattr(self, name, self._scope[name])
        self.text = f"({', '.join(self._parameters)}) -> Tensor[]"
        self.names = functools.lru_cache(self._names)

    def _names(self, count: int) -> list[Any]:
        """Of the tensors that `split` gives, if they are so many."""
        names: list[Any] = [path.removeprefix("primitive.") for path in self._tensors.values()]
        fields = self._item_fields or [""]
        listed = range((count - len(names)) // len(fields))
        return names + [(number, field) for number in listed for field in fields]

    def _add(self, kind: Any, path: str) -> str:
        """Notes a field, and gives the source that builds it from its leaves' variables."""
        name = path.removeprefix("primitive.").replace(".", "_")
        if kind in _SCALARS:
            self._constants[name] = path
            self._parameters.append(f"{_SCALARS[kind]} {name}")
            self._arguments.append(f"[*{path}]" if _SCALARS[kind].endswith("[]") else path)
            return name
        if isinstance(kind, UnionType):
            (kind,) = set(typing.get_args(kind)) - {NoneType}
        if kind in (Tensor, OptTensor):
            self._tensors[name] = path
            self._parameters.append(f"Tensor? {name}")
            self._arguments.append(path)
            return name
        is_list = typing.get_origin(kind) is list
        kind = typing.get_args(kind)[0] if is_list else kind
        self._scope[f"{name}_type"] = kind
        if is_list:
            self._item_fields = getattr(kind, "_fields", ())
            flat = f"[leaf for item in {path} for leaf in item]" if self._item_fields else path
            self._listed[f"*{name}"] = f"*{flat}"
            self._parameters.append(f"Tensor?[] {name}")
            self._arguments.append(flat)
            items = f"zip(*[iter({name})] * {len(self._item_fields)})"
            return f"[new({name}_type, item) for item in {items}]" if self._item_fields else name
        if hasattr(kind, "unflatten"):
            self._constants[name] = path
            self._parameters += [f"Tensor?[] {name}", f"SymInt[] {name}_sizes"]
            self._arguments.append(f"*(([], []) if {path} is None else {path}.flatten())")
            self._unflatten.append(
                f"{name} = {name}_type.unflatten({name}, {name}_sizes) if {name} else None"
            )
            return name
        fields = typing.get_type_hints(kind).items()
        leaves = "".join(
            f"{self._add(hint, f'{path}.{field}')}, " for field, hint in fields if field[0] != "_"
        )
        is_tuple = issubclass(kind, tuple)
        return f"new({name}_type, ({leaves}))" if is_tuple else f"{name}_type({leaves})"
