"""Turns a model's PyG layers into ours in place, and back."""

import logging
from typing import Any, TypeVar

import torch
from torch_geometric.nn import MessagePassing

import gnnlayers.nn
from gnnlayers.nn._hetero.graph_module import FusedGraphModule, can_fuse, set_base
from gnnlayers.nn._propagate import Traced, traced
from gnnlayers.nn._pyg import DropIn, FusedConv, change_class

Model = TypeVar("Model", bound=torch.nn.Module)

_log = logging.getLogger("gnnlayers")

_EXPORTS = [getattr(gnnlayers.nn, name) for name in gnnlayers.nn.__all__]
_LAYERS = [export for export in _EXPORTS if isinstance(export, type)]
_STOCK: dict[type, Any] = {ours: ours._stock for ours in _LAYERS if issubclass(ours, DropIn)}
_OURS = {stock: ours for ours, stock in _STOCK.items()}


def _modules(model: Any) -> list[tuple[str, Any]]:
    if not isinstance(model, torch.nn.Module):
        raise TypeError(f"model must be a torch.nn.Module, got {type(model).__name__}")
    return [(name or "the model", module) for name, module in model.named_modules()]


def _why_left(module: torch.nn.Module) -> str | None:
    """Why a graph layer stays as it is; None for a layer to convert, and for any other module."""
    if isinstance(module, torch.jit.ScriptModule):
        known = module.original_name in [stock.__name__ for stock in _OURS]
        return "it is scripted" if known else None
    if type(module) in _OURS:
        return "its forward is replaced" if "forward" in vars(module) else None
    if isinstance(module, (DropIn, Traced)):
        return None
    parent = next((base for base in type(module).__mro__ if base in _OURS), None)
    if parent is None and not isinstance(module, MessagePassing):
        return None
    if torch.nn.utils.parametrize.is_parametrized(module):
        return "it is parametrized; accelerate it before that"
    if parent is not None and not isinstance(module, MessagePassing):
        return f"it is a subclass; derive it from gnnlayers.nn.{parent.__name__}"
    return None


def accelerate(model: Model) -> Model:
    """Speeds up the model's graph layers in place, and returns the model.

    A layer that gnnlayers has gets our class. Any other `MessagePassing` keeps its code, and has
    its messages fused as they are computed.

    The modules, their Parameters and their hooks stay the same objects, so optimizers and
    checkpoints carry on. The logger "gnnlayers" names each converted layer at level INFO, and at
    level WARNING each graph layer that stays on PyG's code, with the reason.

    >>> from torch_geometric.nn import GCN
    >>> type(accelerate(GCN(8, 4, num_layers=2)).convs[0]).__module__
    'gnnlayers.nn.conv.gcn_conv'
    """
    for name, module in _modules(model):
        kind = getattr(module, "original_name", type(module).__name__)
        if (reason := _why_left(module)) is not None:
            _log.warning("left %s (%s): %s", name, kind, reason)
        elif type(module) in _OURS:
            change_class(module, _OURS[type(module)])
            if isinstance(module, FusedConv) and (reason := module._why_never_fused()):
                _log.warning("converted %s (%s), but it runs PyG's code: %s", name, kind, reason)
            else:
                _log.info("converted %s (%s)", name, kind)
        elif isinstance(module, MessagePassing) and not isinstance(module, (DropIn, Traced)):
            module.__class__ = traced(module.__class__)
            _log.info("took over the messages of %s (%s)", name, kind)
        elif can_fuse(module):
            set_base(module, FusedGraphModule).recompile()
            _log.info("joined the types of %s (%s)", name, kind)
    return model


def restore(model: Model) -> Model:
    """Gives each of our layers that PyG has PyG's class, in place, and returns the model.

    A pickle of the whole model then loads without gnnlayers.
    """
    for name, module in _modules(model):
        kind = type(module).__name__
        if type(module) in _STOCK:
            change_class(module, _STOCK[type(module)])
            _log.info("restored %s (%s)", name, kind)
        elif isinstance(module, Traced) and "_stock" in vars(type(module)):
            module.__class__ = module._stock
            _log.info("restored %s (%s)", name, kind)
        elif isinstance(module, FusedGraphModule):
            set_base(module, torch.fx.GraphModule).recompile()
            _log.info("restored %s (%s)", name, kind)
        elif isinstance(module, DropIn):
            _log.warning("left %s (%s): it is a subclass of a gnnlayers layer", name, kind)
    return model
