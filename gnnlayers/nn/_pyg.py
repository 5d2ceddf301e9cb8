"""What it takes to subclass a PyG layer. The only file that touches PyG's private names.

If PyG renames one, the layers fall back to PyG's own code: that costs speed, never correctness.
"""

import inspect
from typing import Any

import torch
import torch_geometric
from torch import Tensor
from torch_geometric.nn import Linear, MessagePassing, aggr

from gnnlayers._backend.fallback import fall_back

_HOOKS = [
    f"_{step}_forward_{kind}"
    for step in ("propagate", "message", "aggregate", "message_and_aggregate", "edge_update")
    for kind in ("pre_hooks", "hooks")
]
_STEPS = (
    "message",
    "aggregate",
    "update",
    "edge_update",
    "message_and_aggregate",
    "explain_message",
)
_REDUCERS = {
    "add": ("sum", aggr.SumAggregation),
    "sum": ("sum", aggr.SumAggregation),
    "mean": ("mean", aggr.MeanAggregation),
    "min": ("min", aggr.MinAggregation),
    "max": ("max", aggr.MaxAggregation),
}


def _is_pygs(definition: Any) -> bool:
    return definition.__module__.startswith("torch_geometric.")


def _is_generated(method: Any) -> bool:
    return method.__module__.endswith("_propagate")


def _is_pygs_propagate(method: Any) -> bool:
    return bool(getattr(method, "__module__", None)) and (_is_generated(method) or _is_pygs(method))


def _renamed(name: str) -> str:
    return f"this PyG release has no {name}; upgrade gnnlayers"


def change_class(module: Any, kind: type) -> None:
    """Makes the module what the constructor of `kind` would have made, but for new parameters."""
    module.__class__, state = kind, module.__dict__
    if not isinstance(module, MessagePassing):
        return
    signatures = getattr(module.inspector, "_signature_dict", {})
    state["inspector"] = inspector = type(module.inspector)(kind)
    getattr(inspector, "_signature_dict", {}).update(signatures)
    # An explanation leaves the old class's `propagate` on the instance.
    left_behind = "propagate" in state and _is_pygs_propagate(state["propagate"])
    if left_behind:
        del state["propagate"]
    module.__setstate__(state)  # which generates the new class's code
    if left_behind and (module.explain or module.decomposed_layers > 1):
        state["propagate"] = MessagePassing.propagate.__get__(module)


class DropIn:
    """Goes before a PyG module in a layer's bases."""

    _stock: Any  # the PyG class that the layer stands in for

    def __init_subclass__(cls, **kwargs: Any) -> None:
        super().__init_subclass__(**kwargs)
        cls._stock = next((base for base in cls.__mro__ if _is_pygs(base)), None)

    def __prepare_scriptable__(self) -> Any:
        """TorchScript cannot compile our `forward`, so it gets PyG's, on the same parameters."""
        if not type(self).__module__.startswith("gnnlayers."):
            return self  # a twin would lose what the user's subclass changes
        twin = self._stock.__new__(self._stock)
        twin.__dict__.update(self.__dict__)
        change_class(twin, self._stock)
        if type(twin) is torch_geometric.nn.RGCNConv:
            twin._use_segment_matmul_heuristic_output = False  # PyG scripts it only after a call
        return twin


class DropInConv(DropIn):
    """Goes before a PyG `MessagePassing` layer in a layer's bases."""

    def _set_jittable_templates(self: Any, *args: Any, **kwargs: Any) -> None:
        # PyG looks a class's source up by its bare name. Ours would hide its parent's, from which
        # the arguments of `propagate` are read.
        sources = getattr(self.inspector, "_source_dict", {})
        for base in type(self).__mro__:
            if _is_pygs(base) and base is not MessagePassing and base.__name__ not in sources:
                sources[base.__name__] = inspect.getsource(base)
        super()._set_jittable_templates(*args, **kwargs)  # type: ignore[misc]
        # If the parent was built first, its generated code would pass for the generic `propagate`,
        # which alone applies an explainer's masks.
        if _is_generated(getattr(type(self), "_orig_propagate", MessagePassing.propagate)):
            type(self)._orig_propagate = MessagePassing.propagate

    def _reducer(self: Any) -> str:
        """The aggregation as sum, mean, min or max; empty for any other."""
        name, module = _REDUCERS.get(self.aggr if isinstance(self.aggr, str) else "", ("", None))
        return name if type(self.aggr_module) is module else ""

    def _why_unfused(self: Any, edge_index: Any) -> str | None:
        """Why this call has to go through PyG's `propagate`; None if it need not."""
        state, own = self.__dict__, type(self)
        for name in _HOOKS:
            if state.get(name, True):
                return "a message passing hook is registered" if name in state else _renamed(name)
        for name in ("_edge_mask", "_apply_sigmoid"):
            if name not in state and name not in self._parameters:
                return _renamed(name)
        stock = own._stock
        for name in _STEPS:
            if name in state or getattr(own, name) is not getattr(stock, name):
                return f"{name} is overridden"
        if not _is_pygs_propagate(state.get("propagate", own.propagate)):
            return "propagate is overridden"
        if self.decomposed_layers > 1:
            return "decomposed_layers is above 1"
        if not self._reducer():
            return f"aggr={self.aggr} is not sum, mean, min or max"
        if isinstance(edge_index, torch_geometric.typing.SparseTensor):
            return "the adjacency is torch-sparse's; pass edge_index or a torch sparse matrix"
        return None

    def _fall_back(self, reason: str, **extras: Any) -> None:
        """Call before PyG's `forward`, with the arguments that it does not know."""
        for name, extra in extras.items():
            if extra is not None:
                raise ValueError(f"{name} needs the compiled path, but {reason}")
        fall_back(type(self).__name__, reason)

    def _explained_edges(self: Any) -> Tensor | None:
        """The weights that an explainer puts on the edges, if one is at work."""
        if not self.explain:
            return None
        if self._edge_mask is None:
            raise ValueError("explain is set, but no edge_mask is")
        return self._edge_mask.sigmoid() if self._apply_sigmoid else self._edge_mask


def is_bare(module: torch.nn.Module, kind: type = Linear) -> bool:
    """Whether calling the module does nothing but what its `kind` does with its parameters."""
    hooked = (
        module._forward_pre_hooks
        or module._forward_hooks
        or module._backward_pre_hooks
        or module._backward_hooks
    )
    return type(module) is kind and not hooked and "forward" not in module.__dict__
