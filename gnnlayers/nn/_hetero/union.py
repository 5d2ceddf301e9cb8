"""Layers of one class and shape as one layer, whose linear maps have a weight for each relation."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from gnnlayers._backend import autocast, snapshot
from gnnlayers._primitives import (
    Factors,
    Message,
    Operand,
    Rows,
    grouped_matmul,
    scatter,
    sddmm,
    segment_matmul,
    spmm,
)
from gnnlayers.graph import EDGE, SOURCE
from gnnlayers.nn._hetero.layout import End, Layout, Relation, Runs
from gnnlayers.nn.conv._linears import check_input

# Where a group's time is the host's, so that fewer launches beat less arithmetic.
HOST_BOUND = ("cuda",)
_IN_ORDER = Rows()


class Maps(NamedTuple):
    weight: Tensor  # [relations, in, out]
    bias: Tensor | None = None

    def factors(self, x: Tensor) -> Factors:
        bias = None if self.bias is None else autocast(self.bias)
        return Factors(autocast(x), autocast(self.weight), bias)


class Union(Layout):
    """A `name` is that of a child or a parameter of each layer."""

    def __init__(self, relations: Sequence[Relation]) -> None:
        super().__init__(relations)
        self.convs, self.first = self.given.conv, self.given.conv[0]
        self.spares_launches = self.device.type in HOST_BOUND
        self._maps: dict[tuple[str, int], Maps] = {}

    def has(self, name: str) -> bool:
        return getattr(self.first, name, None) is not None

    def edge_values(self) -> Any:
        values = self.given.edge_values
        return None if values[0] is None else self.usage.join(values)

    def _stacked(self, tensors: list[Any]) -> Any:
        if tensors[0] is None:
            return None
        return self.usage.join(tensors).view(len(tensors), *tensors[0].shape)

    def parameter(self, name: str) -> Any:
        """[relations, *], or None if the layers have none."""
        place = "_parameters" if name in self.first._parameters else "_buffers"
        return self._stacked([vars(conv)[place][name] for conv in self.convs])

    def _linears(self, name: str) -> list[dict[str, Any]]:
        return [conv._modules[name]._parameters for conv in self.convs]

    def bias_of(self, name: str) -> Tensor | None:
        return self._stacked([linear["bias"] for linear in self._linears(name)])

    def maps_of(self, linears: list[dict[str, Any]], x: Tensor) -> Maps:
        """Of linear modules with these parameters, which are to map x."""
        weights, width = [linear["weight"] for linear in linears], x.shape[1]
        for weight in weights:
            if weight.shape[1] != width:
                check_input(x, weight)
        return Maps(self._stacked(weights).mT, self._stacked([each["bias"] for each in linears]))

    def maps(self, name: str, x: Tensor) -> Maps:
        if (key := (name, x.shape[1])) not in self._maps:
            self._maps[key] = self.maps_of(self._linears(name), x)
        return self._maps[key]

    def on_slots(self, maps: str | Maps, rows: Tensor, end: End) -> Tensor:
        """Maps a row for each slot."""
        maps = self.maps(maps, rows) if isinstance(maps, str) else maps
        return segment_matmul(maps.factors(rows), self.ptr(end.runs.counts))

    def on_edges(self, maps: str | Maps, rows: Tensor) -> Tensor:
        """Maps a row for each edge, and then perhaps one for each target slot's loop."""
        maps = self.maps(maps, rows) if isinstance(maps, str) else maps
        if len(rows) == (count := sum(self.given.edges)):
            return segment_matmul(maps.factors(rows), self.ptr(self.given.edges))
        edges, loops = rows.tensor_split([count])
        return torch.cat([self.on_edges(maps, edges), self.on_slots(maps, loops, self.targets)])

    def on_nodes(self, maps: Maps, end: End) -> Tensor:
        """Maps each slot's features, which have one width."""
        if end.runs == Runs.in_turn(end.runs.counts):
            return self.on_slots(maps, end.nodes.x, end)
        slots = self.slots(end.runs)
        return segment_matmul(maps.factors(end.nodes.x), slots.ptr, Rows.of(slots.csr))

    def projected(self, name: str, end: End, biased: bool = True) -> Tensor:
        """Maps each slot's features, of any widths."""
        if end.nodes.has_one_width:
            maps = self.maps(name, end.nodes.x)
            return self.on_nodes(maps if biased else Maps(maps.weight), end)
        linears, distinct, factors = self._linears(name), {id(x): x for x in end.features}, []
        saved = {key: snapshot(x, linears[0]["weight"]) for key, x in distinct.items()}
        for x, linear in zip(end.features, linears, strict=True):
            if (weight := linear["weight"]).shape[1] != x.shape[1]:
                check_input(x, weight)
            factors.append(Maps(weight.T, linear["bias"] if biased else None).factors(saved[id(x)]))
        return self.usage.join(grouped_matmul(factors))

    def whole(self, rows: Tensor, bias: Tensor | None = None, root: str | None = None) -> Tensor:
        """Adds to each target slot's row its relation's bias, and its features under `root`."""
        if bias is not None:
            rows = sddmm(self.slots(self.targets.runs).csr, _plus(rows, bias))
        return rows if root is None else rows + self.projected(root, self.targets)

    def summed(self, rows: Tensor, bias: Tensor | None = None, root: str | None = None) -> Tensor:
        """`whole`, added up to a row for each output."""
        if root is not None and not self.targets.nodes.has_one_width:
            return self.summed(self.whole(rows, bias, root))
        message = Message("copy", Operand(rows, EDGE)) if bias is None else _plus(rows, bias)
        out = spmm(self.slots(self.outputs).csr, message)
        return out if root is None else out.add_(self.roots(self.maps(root, self.keys.nodes.x)))

    def onto_outputs(self, name: str, rows: Tensor, gather: Rows = _IN_ORDER) -> Tensor:
        """Maps a row for each target slot, and adds up those of each output."""
        factors, (ptr, outputs) = self.maps(name, rows).factors(rows), self.slots(self.outputs)
        return segment_matmul(factors, ptr, gather, Rows.of(outputs))

    def roots(self, maps: Maps) -> Tensor:
        """Each output's own features under all its relations' maps, which are added up first."""
        by_key, (weight, bias) = self.by_key(), maps
        merged = Maps(
            scatter(by_key, weight.mT).mT, None if bias is None else scatter(by_key, bias)
        )
        return self.on_nodes(merged, self.keys)

    def by_keys(self, outputs: Tensor) -> dict[Any, Tensor]:
        """Of a new tensor with a row for each output."""
        parts = self.usage.split(outputs, self.keys.runs.counts, self.owners)
        return dict(zip(dict.fromkeys(self.given.key), parts, strict=True))


def _plus(rows: Tensor, bias: Tensor) -> Message:
    return Message("add", Operand(rows, EDGE), Operand(bias.to(rows.dtype), SOURCE))
