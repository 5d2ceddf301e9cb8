"""One side of a comparison, and the list of features that run on it."""

import random
from dataclasses import dataclass
from typing import NamedTuple

import torch

import gnnlayers

from differential.cases import Case, stock_class


class Feature(NamedTuple):
    run: object
    falls_back: bool  # whether it may; all others run under `strict()`
    draws: int  # of the quick slice
    tolerance: float


FEATURES = {}


def feature(falls_back=False, draws=39, tolerance=1e-8):
    def register(run):
        FEATURES[run.__name__] = Feature(run, falls_back, draws, tolerance)
        return run

    return register


@dataclass
class Trial:
    """One side of a comparison. Both sides make the same random choices."""

    case: Case
    kind: type
    accelerated: bool = False

    def __post_init__(self):
        self.draws = random.Random(self.case.seed)
        self.is_stock = self.kind is stock_class(self.case.name) and not self.accelerated

    def pick(self, choices):
        return self.draws.choice(list(choices))

    def layer(self, lazy=False):
        layer = self.case.layer(self.kind, lazy)
        return gnnlayers.accelerate(layer) if self.accelerated else layer

    def inputs(self, *variant):
        tensors = self.case.tensors(*variant)
        return {name: t.requires_grad_(t.is_floating_point()) for name, t in tensors.items()}

    def results(self, layer=None, tensors=None):
        """The outputs, and the gradients of whatever wants one."""
        layer = self.layer() if layer is None else layer
        tensors = tensors or self.inputs()
        outs = self.case.call(layer, tensors)
        return outs, gradients(loss(outs), [*tensors.values(), *layer.parameters()])

    def model(self):
        """A module of plain positional tensors, and those."""
        return Model(self.case, self.layer()), tuple(self.case.tensors().values())

    def of_x(self):
        """The first output as a function of x, and x."""
        layer, tensors = self.layer(), self.case.tensors()
        return lambda x: self.case.call(layer, tensors | {"x": x})[0], tensors["x"]


class Model(torch.nn.Module):
    def __init__(self, case, layer):
        super().__init__()
        self.case, self.layer, self.names = case, layer, list(case.tensors())

    def forward(self, *tensors):
        return tuple(self.case.call(self.layer, dict(zip(self.names, tensors, strict=True))))


def pattern(like):
    return (
        torch.arange(like.numel(), dtype=torch.float64, device=like.device).sin().view(like.shape)
    )


def loss(outs):
    return sum((out * pattern(out)).sum().real for out in outs if out.requires_grad)


def gradients(total, tensors, **options):
    wanted = [tensor for tensor in tensors if getattr(tensor, "requires_grad", False)]
    return torch.autograd.grad(total, wanted, materialize_grads=True, **options)
