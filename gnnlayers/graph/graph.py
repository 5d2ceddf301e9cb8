"""`Graph`: edges that are checked once and sorted once."""

from typing import Any

import torch
from torch import Tensor

from gnnlayers._backend import modes
from gnnlayers._backend.tensors import plain_index
from gnnlayers.graph import _checks
from gnnlayers.graph._groupings import Groupings
from gnnlayers.graph._stray import check_inferred

__all__ = ["Graph"]

_PICKLE_FORMAT = 1
_ENDS = "source", "target"
_ARGUMENT_OF = {"source": "edge_index[0]", "target": "edge_index[1]", "relation": "edge_type"}
_SIDES_OF = {
    "loops": ("loops",),
    "target": ("target",),
    "source": ("source",),
    "relation": ("relation",),
    "pair": ("target_pair", "source_pair"),
}


def _count(name: str, value: Any) -> int | None:
    return None if value is None else _checks.as_count(name, value)


def _checked(tensors: list[Tensor], given: dict[str, Any], square: bool) -> Groupings:
    """Groupings that own checked copies of `edge_index` and perhaps `edge_type`.

    A size of None is inferred.
    """
    readable = modes.can_read(tensors[0]) and (len(tensors) == 1 or modes.can_read(tensors[1]))
    if readable:
        indices, ranges = modes.outside_inference(lambda: _checks.copies_and_ranges(tensors))
        least = {side: high + 1 for side, (_, high) in zip(given, ranges, strict=True)}
    else:
        indices, least = [*tensors[0].unbind(), *tensors[1:]], {}
        for side, index in zip(given, indices, strict=True):
            if given[side] is None:
                least[side] = _checks.traced_end(tensors[0] if square and side in _ENDS else index)
    if square and readable:
        least["source"] = least["target"] = max(least["source"], least["target"])
    sizes = {side: least[side] if size is None else size for side, size in given.items()}

    checked = dict(zip(given, indices, strict=True))
    for i, (side, size) in enumerate(sizes.items()):
        if readable:
            _checks.check_range(_ARGUMENT_OF[side], ranges[i], size)
        else:
            checked[side] = _checks.checked_index(indices[i], _ARGUMENT_OF[side], size)
    if given.get("relation", 0) is None:
        check_inferred("edge_type", sizes["relation"], indices[0].shape[0], "give num_relations")
    return Groupings(checked, sizes)


def _check_state(state: dict[str, Any]) -> None:
    """Of a pickle, which may have been damaged since its graph was checked."""
    indices, sizes, mask = state["indices"], state["sizes"], state["mask"]
    if not {*_ENDS} <= indices.keys() == sizes.keys() <= _ARGUMENT_OF.keys():
        raise ValueError(f"it has indices for {list(indices)} and sizes for {list(sizes)}")
    if len(state["inferred"]) != len(_ENDS):
        raise ValueError(f"inferred must be a pair, got {state['inferred']}")
    source = indices["source"]
    tensors = {_ARGUMENT_OF[side]: (index, torch.int32) for side, index in indices.items()}
    tensors |= {} if mask is None else {"mask": (mask, torch.bool)}
    for name, (tensor, dtype) in tensors.items():
        _checks.check_tensor(name, tensor, source.device)
        _checks.check_shape(name, tensor, (source.numel(),))
        if tensor.dtype != dtype or (dtype == torch.int32 and not tensor.is_contiguous()):
            raise ValueError(f"{name} must be contiguous {dtype}, got {tensor.dtype}")
    sizes = {side: _checks.as_count("size", sizes[side]) for side in indices}
    if modes.can_read(source) and not modes.loads_values_later():
        for side, found in zip(indices, _checks.value_ranges([*indices.values()]), strict=True):
            _checks.check_range(_ARGUMENT_OF[side], found, sizes[side])


class Graph:
    """An immutable set of edges, which every op and layer takes in place of `edge_index`.

    Args:
        edge_index: Integers [2, E]. An edge runs from row 0 to row 1.
        size: The number of nodes, or (sources, targets). If it is left out, it is inferred, and
            layers then accept features for more nodes than the edges mention.
        edge_type: Integers [E], each edge's relation.
        num_relations: Inferred from `edge_type` if it is left out.

    >>> graph = Graph(torch.tensor([[0, 1], [1, 2]]), edge_type=torch.tensor([0, 1])).prepare()
    >>> graph
    Graph(size=(3, 3), num_edges=2, num_relations=2, device=cpu)
    """

    def __init__(
        self,
        edge_index: Tensor,
        size: int | tuple[int | None, int | None] | None = None,
        edge_type: Tensor | None = None,
        num_relations: int | None = None,
    ) -> None:
        if size is None and hasattr(edge_index, "sparse_size"):
            size = edge_index.sparse_size()
        ends = size if isinstance(size, tuple | list) else (size, size)
        if len(ends) != 2:
            raise ValueError(f"size must be a number or (sources, targets), got {size}")
        edge_index = _checks.as_index("edge_index", edge_index, (2, None))
        indices = [edge_index]
        sizes = {"source": _count("size", ends[0]), "target": _count("size", ends[1])}
        if edge_type is not None:
            shape, device = edge_index.shape[1:], edge_index.device
            indices.append(_checks.as_index("edge_type", edge_type, shape, device))
            sizes["relation"] = _count("num_relations", num_relations)
        elif num_relations is not None:
            raise ValueError("num_relations needs edge_type")

        self._inferred = ends[0] is None, ends[1] is None
        self._groupings = _checked(indices, sizes, square=all(self._inferred))
        self._mask: Tensor | None = None

    @property
    def size(self) -> tuple[int, int]:
        """The numbers of sources and of targets."""
        return self._groupings.sizes["source"], self._groupings.sizes["target"]

    @property
    def num_edges(self) -> int:
        """Masked edges included: per-edge values always have one entry for each edge given."""
        return self._groupings.indices["source"].shape[0]

    @property
    def num_relations(self) -> int | None:
        return self._groupings.sizes.get("relation")

    @property
    def device(self) -> torch.device:
        return self._groupings.indices["source"].device

    @property
    def edge_index(self) -> Tensor:
        """An int64 copy of the edges, masked ones included."""
        indices = self._groupings.indices
        return torch.stack([indices["source"], indices["target"]]).long()

    @property
    def edge_type(self) -> Tensor | None:
        """An int64 copy of the edges' relations."""
        relation = self._groupings.indices.get("relation")
        return None if relation is None else relation.long()

    @property
    def mask(self) -> Tensor | None:
        """A copy of which edges count; None if all do."""
        return None if self._mask is None else self._mask.clone()

    @property
    def nbytes(self) -> int:
        """The memory that the edges and the groupings built so far take."""
        own = 0 if self._mask is None else self._mask.nbytes
        return own + self._groupings.nbytes

    def prepare(self, *by: str) -> "Graph":
        """Builds groupings now instead of on first use, and returns the graph.

        `by` names any of "target", "source", "relation", "pair" and "loops", a second copy of the
        edges for layers that add self-loops. The default is all that the graph has, with the loops
        only if it is square and untyped. Calls on a prepared graph do not sort it again, under
        `torch.compile` or capture too.
        """
        known = list(_SIDES_OF)[: 3 if self.num_relations is None else None]
        for name in by:
            if name not in known:
                raise ValueError(f"by must be among {known} for this graph, got {name!r}")
        self._check_inferred(*_ENDS)
        looped = self.num_relations is None and self.size[0] == self.size[1]
        sides = [side for name in by or known[0 if looped else 1 :] for side in _SIDES_OF[name]]
        self._groupings.for_call().prepare(sides)
        return self

    def masked(self, keep: Tensor) -> "Graph":
        """A graph in which only the edges where `keep` (bool [E]) is true count, in degrees and
        extremes too. It shares this graph's groupings, so nothing is sorted again."""
        _checks.check_tensor("keep", keep, self.device)
        if keep.dtype != torch.bool or keep.shape != (self.num_edges,):
            found = f"{keep.dtype} {list(keep.shape)}"
            raise ValueError(f"keep must be torch.bool [{self.num_edges}], got {found}")
        keep = plain_index(keep)
        return self._with(
            self._groupings, keep.clone() if self._mask is None else keep & self._mask
        )

    def to(self, device: torch.device | str | int, non_blocking: bool = False) -> "Graph":
        """The graph on `device`, as prepared as this one is."""
        with torch.inference_mode(False):
            indices = self._groupings.indices
            moved = {s: i.to(device, non_blocking=non_blocking) for s, i in indices.items()}
            if moved["source"] is indices["source"]:
                return self
            if non_blocking and moved["source"].is_cpu:
                torch.accelerator.synchronize(self.device)  # the host is about to read them
            groupings = Groupings(moved, self._groupings.sizes, self._groupings.ordered)
            groupings.prepare(self._groupings.prepared())
            return self._with(groupings, None if self._mask is None else self._mask.to(device))

    def _check_inferred(self, *ends: str) -> None:
        """Call before taking memory for each node at these ends."""
        for end in ends:
            if self._inferred[_ENDS.index(end)]:
                size = self._groupings.sizes[end]
                check_inferred("edge_index", size, self.num_edges, "give the Graph its size")

    @staticmethod
    def _of(groupings: Groupings) -> "Graph":
        graph = object.__new__(Graph)
        graph._inferred, graph._groupings, graph._mask = (False, False), groupings, None
        return graph

    def _with(self, groupings: Groupings, mask: Tensor | None) -> "Graph":
        graph = Graph._of(groupings)
        graph._inferred, graph._mask = self._inferred, mask
        return graph

    def __getstate__(self) -> dict[str, Any]:
        # Groupings belong to a device and to a build, so they are made again after loading.
        return {
            "format": _PICKLE_FORMAT,
            "indices": self._groupings.indices,
            "sizes": self._groupings.sizes,
            "inferred": self._inferred,
            "mask": self._mask,
        }

    def __setstate__(self, state: dict[str, Any]) -> None:
        if state.get("format", _PICKLE_FORMAT) != _PICKLE_FORMAT:
            raise ValueError(f"this Graph has format {state['format']}; upgrade gnnlayers")
        try:
            _check_state(state)
        except (AttributeError, KeyError, TypeError, ValueError) as error:
            raise ValueError(f"this Graph's pickle is damaged: {error}") from error
        self._groupings = Groupings(state["indices"], state["sizes"])
        self._inferred, self._mask = state["inferred"], state["mask"]

    def __repr__(self) -> str:
        relations = "" if self.num_relations is None else f", num_relations={self.num_relations}"
        masked = "" if self._mask is None else ", masked"
        edges = f"num_edges={self.num_edges}{relations}{masked}"
        return f"Graph(size={self.size}, {edges}, device={self.device})"
