"""What it takes to subclass a PyG layer, by the private names of `MessagePassing`.

If PyG renames one, the layers fall back to PyG's own code: that costs speed, never correctness.
"""

import functools
import inspect
import itertools
import operator
import sys
from collections.abc import Sequence
from typing import Any, ClassVar, NamedTuple

import torch_geometric
from torch import Tensor
from torch_geometric.nn import MessagePassing, aggr
from torch_geometric.nn.to_hetero_transformer import ToHeteroTransformer

from gnnlayers._backend import SERVED, fall_back, has_unusual_parameter, modes, why_without_kernels

_PYG = "torch_geometric."
HOOKS = [
    f"_{step}_forward_{kind}"
    for step in ("propagate", "message", "aggregate", "message_and_aggregate", "edge_update")
    for kind in ("pre_hooks", "hooks")
]
_EXPLAINERS_STATE = "_explain", "_edge_mask", "_apply_sigmoid"
DRIVERS = "propagate", "edge_updater"  # which call the steps, and whose code PyG generates
_GENERATED = tuple(f"_{name}" for name in DRIVERS)  # the ends of those modules' names
_STEPS = (
    "message",
    "aggregate",
    "update",
    "edge_update",
    "message_and_aggregate",
    "explain_message",
)
_HOOKS_SKIPPED = "the hooks of aggr_module do not run, since PyG's code cannot take this call"
_REDUCERS = {
    "add": ("sum", aggr.SumAggregation),
    "sum": ("sum", aggr.SumAggregation),
    "mean": ("mean", aggr.MeanAggregation),
    "min": ("min", aggr.MinAggregation),
    "max": ("max", aggr.MaxAggregation),
}
REDUCE_OF = {kind: reduce for reduce, kind in _REDUCERS.values()}


def _is_pygs(definition: Any) -> bool:
    return str(getattr(definition, "__module__", None)).startswith(_PYG)


def _is_ours(kind: type) -> bool:
    return kind.__module__.startswith("gnnlayers.")


def _is_generated(method: Any) -> bool:
    return str(getattr(method, "__module__", None)).endswith(_GENERATED)


def _has_pygs_drivers(module: str | None) -> bool:
    return module is not None and (module.endswith(_GENERATED) or module.startswith(_PYG))


@functools.cache
def _sources(kind: type) -> dict[str, str]:
    """The sources from which PyG reads the drivers' arguments. It looks them up by the classes'
    bare names, so ours would hide its own."""
    sources: dict[str, str] = {}
    for base in reversed(kind.__mro__):
        name = base.__name__
        if _is_pygs(base) and base is not MessagePassing:
            sources[name] = inspect.getsource(base)
        elif name in sources and not _is_ours(base):  # a user's class has that name too
            inherited = sources.pop(name)
            try:
                own = inspect.getsource(base)
            except (OSError, TypeError):
                continue  # PyG then fails likewise, and generates nothing
            for driver in DRIVERS:
                if f"self.{driver}(" in own:
                    inherited = inherited.replace(f"{driver}_type:", "")
            sources[name] = own + inherited
    return sources


def _forget_cleared_mask(module: Any) -> None:
    """`GNNExplainer` leaves its mask's name among the parameters. PyG would wrap each later mask in
    a new `Parameter`, which cuts off the gradient that the next explainer needs."""
    if "_edge_mask" in module._parameters and module._parameters["_edge_mask"] is None:
        module.__dict__["_edge_mask"] = module._parameters.pop("_edge_mask")


def _renamed(name: str) -> str:
    return f"this PyG release has no {name}; upgrade gnnlayers"


def change_class(module: Any, kind: type) -> None:
    """Makes the module what the constructor of `kind` would have made, but for new parameters."""
    module.__class__, state = kind, module.__dict__
    if not isinstance(module, MessagePassing):
        return
    _forget_cleared_mask(module)
    signatures = getattr(module.inspector, "_signature_dict", {})
    state["inspector"] = inspector = type(module.inspector)(kind)
    getattr(inspector, "_signature_dict", {}).update(signatures)
    # An explanation leaves the old class's `propagate` on the instance.
    left_behind = _has_pygs_drivers(getattr(state.get("propagate"), "__module__", None))
    if left_behind:
        del state["propagate"]
    module.__setstate__(state)  # which generates the new class's code
    if left_behind and (module.explain or module.decomposed_layers > 1):
        state["propagate"] = MessagePassing.propagate.__get__(module)


class DropIn:
    """Goes before a PyG module in a layer's bases."""

    _stock: ClassVar[Any]  # the PyG class that the layer stands in for

    def __init_subclass__(cls, **kwargs: Any) -> None:
        super().__init_subclass__(**kwargs)
        cls._stock = next((base for base in cls.__mro__ if _is_pygs(base)), None)

    def __prepare_scriptable__(self) -> Any:
        """TorchScript cannot compile our `forward`, so it gets PyG's, on the same parameters."""
        kind = self._stock
        if not _is_ours(own := type(self)):
            if not _is_ours(next(base for base in own.__mro__ if "forward" in vars(base))):
                return self
            # The twin must keep what else the user's subclass changes.
            types = inspect.get_annotations(kind) | inspect.get_annotations(own)
            members = {
                "forward": kind.forward,
                "__module__": own.__module__,
                "__annotations__": types,
            }
            kind = type(own.__name__, (own,), members)
        twin = kind.__new__(kind)
        twin.__dict__.update(self.__dict__)
        change_class(twin, kind)
        if self._stock is torch_geometric.nn.RGCNConv:
            twin._use_segment_matmul_heuristic_output = False  # PyG scripts it only after a call
        return twin


class Plan(NamedTuple):
    """What a layer's settings make of its calls. It is made once for them, and never pickled."""

    reason: str | None  # why they need PyG's `propagate`, if they do
    reduce: str  # sum, mean, min or max
    reverse: bool  # whether messages run from row 1 to row 0
    nodes_first: bool  # in a matrix
    takes_epilogue: bool  # on a matrix
    for_speed: bool  # see `modes.is_for_speed`


def _make_plan(
    drivers: tuple[Any, Any],
    name: str,
    module: type,
    flow: str,
    node_dim: int,
    decomposed_layers: int,
    for_speed: bool,
) -> Plan:
    (reduce, kind), reason = _REDUCERS.get(name, ("", None)), None
    # In a model with shared modules, torch.export gives each a subclass under its own name.
    if not (module is kind or (kind in module.__mro__ and _is_pygs(module))):
        reason = f"aggr={name} is not sum, mean, min or max"
    if decomposed_layers > 1:
        reason = "decomposed_layers is above 1"
    for driver, defined_in in zip(DRIVERS, drivers, strict=True):
        reason = reason if _has_pygs_drivers(defined_in) else f"{driver} is overridden"
    first = node_dim in (0, -2)
    linear = reduce in ("sum", "mean")
    return Plan(reason, reduce, flow == "target_to_source", first, first and linear, for_speed)


_plans = functools.lru_cache(256)(_make_plan)


def stock_class(kind: Any) -> Any:
    """PyG's class, if this is that or ours for it, and nobody has patched its steps; else None."""
    stock = kind._stock if _is_ours(kind) or ("_stock" in vars(kind) and _is_pygs(kind)) else kind
    methods = [getattr(own, name, None) for own in (kind, stock) for name in _STEPS]
    methods += [getattr(stock, "forward", None)]
    drivers = [getattr(getattr(stock, name, None), "__module__", None) for name in DRIVERS]
    return stock if all(map(_is_pygs, methods)) and all(map(_has_pygs_drivers, drivers)) else None


_watchers = operator.itemgetter(*HOOKS, "_explain")
_arrangement = operator.itemgetter("_decomposed_layers", "flow", "node_dim")
_USUAL = {(1, "source_to_target", 0), (1, "source_to_target", -2)}


def are_plain(layers: Sequence[Any]) -> bool:
    """Whether each one's `propagate` takes its class's steps over rows of nodes, unwatched."""
    states = [*map(vars, layers)]
    try:
        is_watched = any(itertools.chain.from_iterable(map(_watchers, states)))
        is_usual = {*map(_arrangement, states)} <= _USUAL
    except KeyError:
        return False
    return is_usual and not is_watched and {*_STEPS, *DRIVERS}.isdisjoint(set().union(*states))


def fuse_conversion() -> None:
    """For `reset_parameters` to call. `to_hetero` has no hook, but it resets each copy of a
    layer, and the model that it is making can be found then."""
    if isinstance(caller := sys._getframe(2).f_locals.get("self"), ToHeteroTransformer):
        from gnnlayers.nn._hetero.graph_module import FusedGraphModule, set_base

        set_base(caller.gm, FusedGraphModule)


class FusedConv(DropIn):
    """Goes before a PyG `MessagePassing` layer in a layer's bases. Its `forward` begins with
    `_plan`, and goes to PyG's if that gives None."""

    flow: str
    node_dim: int
    _takes_ids_and_explainers: ClassVar[bool] = False
    # Each step's name, and the method of PyG's that the kernels stand in for.
    _fused_steps: ClassVar[Any]

    def __init_subclass__(cls, **kwargs: Any) -> None:
        super().__init_subclass__(**kwargs)
        # Noted now, since a user may patch PyG's class itself.
        steps = {name: getattr(cls._stock, name, None) for name in _STEPS}
        cls._fused_steps = [(name, s if _is_pygs(s) else None) for name, s in steps.items()]

    def reset_parameters(self) -> None:
        super().reset_parameters()  # type: ignore[misc]
        fuse_conversion()

    def __setattr__(self, name: str, value: Any) -> None:
        super().__setattr__(name, value)
        if name == "_edge_mask":
            _forget_cleared_mask(self)

    def _set_jittable_templates(self: Any, *args: Any, **kwargs: Any) -> None:
        getattr(self.inspector, "_source_dict", {}).update(_sources(self.__class__))
        super()._set_jittable_templates(*args, **kwargs)  # type: ignore[misc]
        # If the parent was built first, its generated code would pass for the generic `propagate`,
        # which alone applies an explainer's masks.
        if _is_generated(getattr(type(self), "_orig_propagate", MessagePassing.propagate)):
            type(self)._orig_propagate = MessagePassing.propagate

    def _why_unfused(self: Any, x: Any, edge_index: Any) -> str | None:
        """Why this call has to go through PyG's `propagate`, for a reason that no plan can know."""
        state, own = self.__dict__, type(self)
        for name in HOOKS:
            if state.get(name, True):
                return "a message passing hook is registered" if name in state else _renamed(name)
        if state.get("_explain", True):
            for name in _EXPLAINERS_STATE:
                if name not in state and name not in self._parameters:
                    return _renamed(name)
            if not own._takes_ids_and_explainers:
                return "an explainer is at work"
        if isinstance(x, Tensor) and not (
            x.dtype.is_floating_point or own._takes_ids_and_explainers
        ):
            return f"x is {x.dtype}, not floating-point"
        for name, step in own._fused_steps:
            if name in state or getattr(own, name) is not step:
                return f"{name} is overridden"
        if isinstance(edge_index, torch_geometric.typing.SparseTensor):
            return "the adjacency is torch-sparse's; pass edge_index or a torch sparse matrix"
        return None

    def _settings(self: Any) -> tuple[Any, str, type, str, int, int]:
        state, own, name = self.__dict__, type(self), self.aggr
        # By their modules, since a bound method in the plans' cache would keep its layer alive.
        drivers = (
            getattr(state.get("propagate", own.propagate), "__module__", None),
            getattr(state.get("edge_updater", own.edge_updater), "__module__", None),
        )
        name = name if isinstance(name, str) else str(name)
        module = self._modules.get("aggr_module")
        pieces = state.get("_decomposed_layers") or self.decomposed_layers  # without its call
        return drivers, name, type(module), self.flow, self.node_dim, pieces

    def _why_never_fused(self) -> str | None:
        return self._why_unfused(None, None) or _make_plan(*self._settings(), True).reason

    def _is_beyond_pyg(self, plan: Plan, x: Any, edge_index: Any) -> bool:
        """Whether PyG's `forward` would refuse these arguments, or read them otherwise."""
        return False

    def _plan(self: Any, x: Any, edge_index: Any, **extras: Any) -> Plan | None:
        """None if this call goes to PyG's `forward`, which does not know the `extras`."""
        if (reason := self._why_unfused(x, edge_index)) is None:
            settings, eager = self._settings(), modes.is_eager()
            make: Any = _plans if eager else _make_plan  # Dynamo would warn of the cache
            plan = make(*settings, eager or modes.is_for_speed())
            reason = plan.reason
        if reason is not None:
            for name, extra in extras.items():
                if extra is not None:
                    raise ValueError(f"{name} needs the compiled path, but {reason}")
            fall_back(type(self).__name__, reason)
            return None

        # PyG's code serves these best, but a call that it cannot take can do without it.
        if hooked := modes.is_hooked(self._modules["aggr_module"]):
            reason = "aggr_module has a hook, or all modules do"
        elif self._parameters and has_unusual_parameter(self):
            reason = "a parameter is sparse, or of a subclass that redefines torch's ops"
        elif not eager or type(x) is not Tensor or x.device not in SERVED:
            reason = why_without_kernels(x)
        if reason is None:
            return plan
        if self._is_beyond_pyg(plan, x, edge_index) or any(e is not None for e in extras.values()):
            if hooked:
                fall_back(type(self).__name__, _HOOKS_SKIPPED)
            return plan  # the primitives fall back by themselves
        fall_back(type(self).__name__, reason)
        return None

    def _explained_edges(self: Any) -> Tensor | None:
        """The weights that an explainer puts on the edges, if one is at work."""
        if not self.explain:
            return None
        if self._edge_mask is None:
            raise ValueError("explain is set, but no edge_mask is")
        return self._edge_mask.sigmoid() if self._apply_sigmoid else self._edge_mask
