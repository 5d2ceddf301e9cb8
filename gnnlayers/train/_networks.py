"""Calls a network as it expects: ours and users' own with a `Graph`, PyG's with tensors."""

import copy
import inspect
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch_geometric.data import Batch
from torch_geometric.nn import MessagePassing
from torch_geometric.nn.kge import KGEModel

from gnnlayers import Graph
from gnnlayers._backend import accumulator
from gnnlayers.models._encoder import Features
from gnnlayers.nn import global_mean_pool

_ID_DROPOUT = 0.25
EDGE_VALUES = "edge_weight", "edge_attr"


class Convention(NamedTuple):
    """What a network takes, besides its features."""

    edge_index: bool = False  # a tensor in place of a `Graph`
    keywords: frozenset[str] = frozenset()  # of edge_weight, edge_attr, edge_type and batch
    embedded_types: frozenset[str] = frozenset()  # the node types that it looks up by id


class WithIds(NamedTuple):
    """Stands for `x` where nodes have learned vectors, which follow their features."""

    x: Tensor | None
    ids: Tensor


class WithValues(NamedTuple):
    """Stands for `graph` where the network takes values by edge."""

    graph: Any
    keywords: dict[str, Any]


def is_pygs(kind: type) -> bool:
    forward = getattr(kind, "forward", None)
    return getattr(forward, "__module__", "").startswith("torch_geometric.")


def convention_of(network: nn.Module) -> Convention:
    parameters = list(inspect.signature(network.forward).parameters)
    layers = [module for module in network.modules() if isinstance(module, MessagePassing)]
    # A network of our layers may call its `Graph` edge_index, as they do.
    on_pyg = any(not type(layer).forward.__module__.startswith("gnnlayers.") for layer in layers)
    edge_index = is_pygs(type(network)) or (parameters[1:2] == ["edge_index"] and on_pyg)
    # PyG's stacks have both keywords, whether or not their layers read them.
    values = [name for name in EDGE_VALUES if getattr(network, f"supports_{name}", True)]
    keywords = {*values, *(("edge_type", "batch") if edge_index else ())}.intersection(parameters)
    tables = getattr(network, "tables", None)
    embedded = tables.keys() if isinstance(tables, nn.ModuleDict) else ()
    return Convention(edge_index, frozenset(keywords), frozenset(embedded))


class NodeIds(nn.Embedding):
    """A learned vector for each node that needs one. Id 0, which is any other node's, is zeros."""

    def __init__(self, count: int, channels: int) -> None:
        super().__init__(count, channels, padding_idx=0)

    def joined_to(self, x: Any) -> Any:
        """The features that a network takes for a batch's `x`."""
        if isinstance(x, dict):
            return {key: self.joined_to(rows) for key, rows in x.items()}
        if not isinstance(x, WithIds):
            return x
        ids = x.ids
        if self.training:  # so that the network also learns to place a node that is new
            ids = ids * (torch.rand(len(ids), device=ids.device) >= _ID_DROPOUT)
        return self(ids) if x.x is None else torch.cat([x.x, self(ids)], 1)


def with_learned_vectors(task: nn.Module, x: Any) -> Any:
    """What the task's network takes for a batch's `x`."""
    ids = getattr(task, "ids", None)
    return ids.joined_to(x) if isinstance(ids, NodeIds) else x


def on_nodes(network: nn.Module, x: Any, graph: Any) -> Any:
    if isinstance(graph, WithValues):
        return network(x, graph.graph, **graph.keywords)
    return network(x, graph)


def node_vectors(network: nn.Module, x: Any, graph: Any) -> Tensor:
    """The rows of all types, one type after the other."""
    out = on_nodes(network, x, graph)
    if isinstance(x, dict):
        if not isinstance(out, dict) or not out.keys() >= x.keys():
            raise ValueError(
                "network must give vectors for every node type; or set data.join_types"
            )
        out = torch.cat([out[key] for key in x])
    return out.to(accumulator(out.dtype))


def on_graphs(network: nn.Module, batch: Batch) -> Tensor:
    """A network of PyG's that gives a row for each node gets the mean of each graph's rows."""
    if not is_pygs(type(network)):
        return network(batch)
    keywords = {name: getattr(batch, name, None) for name in convention_of(network).keywords}
    out = network(batch.x, batch.edge_index, **keywords)
    by_node = len(out) == len(batch.batch)
    return global_mean_pool(out, batch.batch, batch.num_graphs) if by_node else out


def float_width(features: Features) -> int:
    """Of what `as_floats` makes."""
    return max(features, 1) if isinstance(features, int) else sum(features)


def as_floats(batch: Batch, x: Features, edge_attr: Features) -> Batch:
    """With categories one-hot and 1 for no features, since PyG's networks encode nothing."""
    batch, device = copy.copy(batch), batch.edge_index.device
    for name, kind, rows in ("x", x, batch.num_nodes), ("edge_attr", edge_attr, batch.num_edges):
        if kind == 0:
            batch[name] = torch.ones(rows, 1, device=device)
        elif isinstance(kind, int):
            batch[name] = batch[name].reshape(rows, kind).float()
        else:
            columns = zip(batch[name].reshape(rows, len(kind)).long().T, kind, strict=True)
            batch[name] = torch.cat([nn.functional.one_hot(*pair) for pair in columns], 1).float()
    return batch


def on_queries(
    network: nn.Module, graph: Graph, source: Tensor, relation: Tensor, *candidates: Tensor
) -> Tensor:
    """Scores `[B, K]` candidates, or all entities. PyG's models score whole triples."""
    if not isinstance(network, KGEModel):
        return network(graph, source, relation, *candidates)
    target = candidates[0] if candidates else torch.arange(graph.size[0], device=source.device)
    triples = torch.broadcast_tensors(source[:, None], relation[:, None], target)
    return network(*(ids.flatten() for ids in triples)).view_as(triples[0])
