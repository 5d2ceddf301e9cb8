"""Makes a config's data and task, each with what it needs to know of the other."""

import copy
import inspect
import pkgutil
from typing import Any

from torch import nn
from torch_geometric.nn.kge import KGEModel
from torch_geometric.nn.models.basic_gnn import BasicGNN

from gnnlayers import accelerate
from gnnlayers.train._configs import instantiate
from gnnlayers.train._networks import float_width, is_pygs
from gnnlayers.train.data._base import GraphData, reading_as
from gnnlayers.train.tasks._base import Task

Config = dict[str, Any]

# A network's argument, where it has one of this name, and the data's attribute that fills it.
_SIZES = {
    "in_channels": "num_features",
    "out_channels": "num_classes",
    "num_entities": "num_entities",
    "num_relations": "num_relations",
    "edge_types": "edge_types",
    "target_type": "target_type",
}
# A user's own network may mean something else by these, so a value in the config stands.
_DEFAULT_SIZES = {
    "edge_channels": "num_edge_features",
    "edge_dim": "num_edge_features",
    "mean_log_degree": "mean_log_degree",
    "num_nodes": "num_entities",
}
FILLED = _SIZES | _DEFAULT_SIZES


def make_data(config: Config, trained: Config | None) -> GraphData:
    """From a whole config, and perhaps a checkpoint's record."""
    data, task = copy.deepcopy(config["data"]), _class_of(config["model"])
    arguments = data.setdefault("init_args", {})
    if "objective" in arguments and hasattr(task, "_objective"):
        arguments["objective"] = task._objective
    if "join_types" in arguments and (network := config["model"]["init_args"].get("network")):
        kind = _class_of(network)
        stock = is_pygs(kind) or kind.__module__.startswith("gnnlayers.")
        if stock and "edge_types" not in inspect.signature(kind).parameters:
            arguments["join_types"] = True
    with reading_as(trained):
        return instantiate(GraphData, data)


def sized_network(config: Config, data: GraphData) -> Config:
    """A network's config, with the sizes that the data gives it."""
    kind, arguments = _class_of(config), dict(config.get("init_args", {}))
    more = dict(config.get("dict_kwargs", {}))
    for name in FILLED.keys() & _parameters(kind, arguments):
        if name in _SIZES or arguments.get(name) is None:
            if hasattr(data, FILLED[name]):
                arguments[name] = getattr(data, FILLED[name])
            elif name in arguments and arguments[name] is None:
                del arguments[name]
    if is_pygs(kind) and not issubclass(kind, KGEModel):
        for name in {"in_channels", "edge_dim"} & arguments.keys():
            arguments[name] = float_width(arguments[name])
        # PyG's stacks hand this on to their layers.
        stack = issubclass(kind, BasicGNN) and kind.supports_edge_attr
        if stack and hasattr(data, "num_edge_features"):
            more.setdefault("edge_dim", float_width(data.num_edge_features))
    return config | {"init_args": arguments} | ({"dict_kwargs": more} if more else {})


def weights_argument(network: Config) -> str | None:
    """The argument by which a network loads pretrained weights, if it can."""
    return getattr(_class_of(network), "_pretrained", None)


def without_weights(network: Config) -> Config:
    """For use with a checkpoint, which must open where the weights that it began with are gone."""
    name = weights_argument(network)
    return network | {"init_args": network["init_args"] | {name: None}} if name else network


def make_task(config: Config, network: Config) -> Task:
    arguments = config["init_args"] | {"network": network}
    task = instantiate(Task, config | {"init_args": arguments})
    _speed_up(task.network)
    return task


def make_network(config: Config) -> nn.Module:
    return _speed_up(instantiate(nn.Module, config))


def _speed_up(network: nn.Module) -> nn.Module:
    return accelerate(network) if is_pygs(type(network)) else network


def _class_of(config: Config) -> Any:
    return pkgutil.resolve_name(config["class_path"])


def _parameters(kind: type, arguments: Config) -> set[str]:
    """The parser also knows those that a class hands on to its parent."""
    return {*inspect.signature(kind).parameters, *arguments}
