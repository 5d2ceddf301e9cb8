"""Fuses a model that `to_hetero` has made.

That is a `GraphModule`, whose code calls a copy of each module for each type. Its graph and its
`code` stay as they are. Only its `forward` is made of another graph, in which each run of such
copies is one call.
"""

import copy
import functools
import operator
from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import Tensor, fx
from torch_geometric import nn as pyg

from gnnlayers.nn._hetero.groups import Call, convolve
from gnnlayers.nn.conv._linears import grouped_linears


def _summed(*calls: Sequence[Any]) -> list[Tensor]:
    results = convolve([Call(*call) for call in calls])
    return [functools.reduce(torch.add, parts) for parts in results.values()]


def _runs(graph: fx.Graph) -> Iterator[list[fx.Node]]:
    """Of calls in a row to children of one module, none of which reads another's result."""
    run: dict[fx.Node, str] = {}
    for node in [*graph.nodes]:
        parent = str(node.target).rpartition(".")[0] if node.op == "call_module" else ""
        if parent not in run.values() or any(given in run for given in node.all_input_nodes):
            if len(run) > 1:
                yield [*run]
            run = {}
        if parent:
            run[node] = parent


def _sums(run: list[fx.Node]) -> dict[fx.Node, fx.Node]:
    """Takes out the additions of results that nothing else reads. Gives each call's last sum."""
    terms = {node: [node] for node in run}
    pending = [user for node in run for user in node.users]
    for node in pending:
        args: Any = node.args
        if node.target is not torch.add or node.kwargs or len({*args}) != 2:
            continue
        if all(each in terms and len(each.users) == 1 for each in args):
            terms[node] = terms.pop(args[0]) + terms.pop(args[1])
            pending += node.users
    return {call: total for total, calls in terms.items() for call in calls}


def _replace(graph: fx.Graph, olds: Sequence[fx.Node], results: fx.Node) -> None:
    for number, old in enumerate(olds):
        old.replace_all_uses_with(graph.call_function(operator.getitem, (results, number)))
    for old in olds:
        _erase(graph, old)


def _erase(graph: fx.Graph, node: fx.Node) -> None:
    """A call, or a sum with its terms."""
    terms = node.all_input_nodes if node.op == "call_function" else []
    graph.erase_node(node)
    for term in terms:
        _erase(graph, term)


def _fused(model: fx.GraphModule) -> fx.Graph | None:
    graph, is_changed = copy.deepcopy(model.graph), False
    for run in [*_runs(graph)]:
        targets = [str(node.target) for node in run]
        modules = [*map(model.get_submodule, targets)]
        are_convs = all(isinstance(module, pyg.MessagePassing) for module in modules)
        are_linears = all(isinstance(module, (pyg.Linear, torch.nn.Linear)) for module in modules)
        if not (are_convs or (are_linears and all(len(n.args) == 1 and not n.kwargs for n in run))):
            continue
        is_changed = True
        with graph.inserting_before(run[0]):
            children = [graph.create_node("get_attr", target) for target in targets]
            if are_linears:
                inputs = [node.args[0] for node in run]
                _replace(graph, run, graph.call_function(grouped_linears, (children, inputs)))
                continue
            sums = _sums(run)
            calls = [
                (child, node.args, dict(node.kwargs), f"edge_index of {target}", sums[node].name)
                for child, node, target in zip(children, run, targets, strict=True)
            ]
            totals = [*dict.fromkeys(sums[node] for node in run)]
            _replace(graph, totals, graph.call_function(_summed, (*calls,)))
    return graph if is_changed else None


class FusedGraphModule(fx.GraphModule):
    def recompile(self) -> Any:
        code = super().recompile()
        if (graph := _fused(self)) is not None:
            type(self).forward = type(fx.GraphModule(self, graph)).forward
        return code

    def __reduce__(self) -> Any:
        return _loaded, super().__reduce__()

    def __prepare_scriptable__(self) -> fx.GraphModule:
        return fx.GraphModule(self, copy.deepcopy(self.graph))


def _loaded(load: Any, arguments: Any) -> fx.GraphModule:
    """Pickles name it."""
    set_base(model := load(*arguments), FusedGraphModule).recompile()
    return model


def set_base(model: fx.GraphModule, base: type[fx.GraphModule]) -> fx.GraphModule:
    """Each instance has a class of its own, which gets its `forward` at the next `recompile`."""
    name, model.__class__ = type(model).__name__, type(base.__new__(base))
    type(model).__name__ = name
    return model


def can_fuse(model: Any) -> bool:
    return type(model).__base__ is fx.GraphModule and _fused(model) is not None
