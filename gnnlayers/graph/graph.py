"""`Graph`: edges that are checked once and sorted once."""

from typing import Any

import torch
from torch import Tensor

from gnnlayers._backend import as_count, as_index, check_shape, check_tensor, modes, plain_index
from gnnlayers.graph._ranges import check_inferred, check_ranges, inferred_sizes
from gnnlayers.graph.csr import CSR, ENDS, SOURCE, TARGET
from gnnlayers.graph.pairs import pair_nodes, pair_shares, with_pairs

__all__ = ["Graph"]

_PICKLE_FORMAT = 1
_ARGUMENT_OF = {"source": "edge_index[0]", "target": "edge_index[1]", "relation": "edge_type"}
# What `prepare` takes, and a part of the CSR that shows it.
_PREPARED = {
    "loops": "loops",
    "target": ("target",),
    "source": ("source",),
    "relation": ("relation",),
    "pair": "target_pair",
}
# The roles in which layers read the pairs.
_READ_WITH_PAIRS = (
    ("target_pair", "source"),
    ("source_pair", "target"),
    ("target", "source_pair"),
    ("target", "target_pair"),
    ("source", "target_pair"),
)


def checked_edges(
    edge_index: Tensor,
    size: tuple[Any, Any],
    edge_type: Tensor | None,
    num_relations: Any,
    reverse: bool = False,
    sorts: int = 0,
    loops: bool = False,
) -> CSR:
    """`CSR.checked`, which sorts by row 1 first unless `reverse`. A size of None is inferred."""
    source, target = edge_index.unbind()
    ends = {"source": source, "target": target} if reverse else {"target": target, "source": source}
    if size[0] is None and size[1] is None:
        size = (nodes := inferred_sizes([edge_index])[0]), nodes
    sizes = {"source": size[0], "target": size[1]}
    if edge_type is not None:
        ends["relation"], sizes["relation"] = edge_type, num_relations
    if size[0] is None or size[1] is None or (edge_type is not None and num_relations is None):
        missing = [name for name in sizes if sizes[name] is None]
        sizes.update(zip(missing, inferred_sizes([ends[name] for name in missing]), strict=True))
        if "relation" in missing:
            check_inferred("edge_type", sizes["relation"], source.shape[0], "give num_relations")
    return CSR.checked(ends, sizes, [*map(_ARGUMENT_OF.__getitem__, ends)], sorts, loops)


def _prepare(csr: CSR, by: list[str]) -> None:
    if "loops" in by:
        csr.with_loops().prepare(TARGET, SOURCE)
    csr.prepare(*[role for role, end in enumerate(ENDS, TARGET) if end in by])
    if "relation" in by:
        csr.view(("relation",), None).prepare(TARGET)
    if "pair" in by:
        for end in (TARGET, SOURCE):
            pair_nodes(csr, end)
            pair_shares(csr, end, torch.float32)
        for roles in _READ_WITH_PAIRS:
            if roles[0] in by or roles[0] not in ENDS:
                with_pairs(csr, *roles).prepare(TARGET)


def _check_state(state: dict[str, Any]) -> None:
    """Of a pickle, which may have been damaged since its graph was checked."""
    indices, sizes, mask = state["indices"], state["sizes"], state["mask"]
    if not {*ENDS} <= indices.keys() == sizes.keys() <= _ARGUMENT_OF.keys():
        raise ValueError(f"it has indices for {list(indices)} and sizes for {list(sizes)}")
    if len(state["inferred"]) != len(ENDS):
        raise ValueError(f"inferred must be a pair, got {state['inferred']}")
    source = indices["source"]
    tensors = {_ARGUMENT_OF[name]: (index, torch.int32) for name, index in indices.items()}
    tensors |= {} if mask is None else {"mask": (mask, torch.bool)}
    for name, (tensor, dtype) in tensors.items():
        check_tensor(name, tensor, source.device)
        check_shape(name, tensor, (source.numel(),))
        if tensor.dtype != dtype or (dtype == torch.int32 and not tensor.is_contiguous()):
            raise ValueError(f"{name} must be contiguous {dtype}, got {tensor.dtype}")
    counts = [as_count("size", sizes[name]) for name in indices]
    if modes.can_read(source) and not modes.loads_values_later():
        check_ranges([_ARGUMENT_OF[name] for name in indices], [*indices.values()], counts)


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
        ends = size if isinstance(size, (tuple, list)) else (size, size)
        if len(ends) != 2:
            raise ValueError(f"size must be a number or (sources, targets), got {size}")
        edge_index = as_index("edge_index", edge_index, (2, None))
        if edge_type is not None:
            edge_type = as_index("edge_type", edge_type, edge_index.shape[1:], edge_index.device)
        elif num_relations is not None:
            raise ValueError("num_relations needs edge_type")
        given = ("size", ends[0]), ("size", ends[1]), ("num_relations", num_relations)
        sources, targets, relations = (n if n is None else as_count(name, n) for name, n in given)
        self._inferred = sources is None, targets is None
        self._csr = modes.outside_inference(
            lambda: checked_edges(edge_index, (sources, targets), edge_type, relations).check()
        )

    @property
    def size(self) -> tuple[int, int]:
        """The numbers of sources and of targets."""
        return self._csr.sizes["source"], self._csr.sizes["target"]

    @property
    def num_edges(self) -> int:
        """Masked edges included: per-edge values always have one entry for each edge given."""
        return self._csr.num_edges

    @property
    def num_relations(self) -> int | None:
        return self._csr.sizes.get("relation")

    @property
    def device(self) -> torch.device:
        return self._csr.indices["source"].device

    @property
    def edge_index(self) -> Tensor:
        """An int64 copy of the edges, masked ones included."""
        indices = self._csr.indices
        return torch.stack([indices["source"], indices["target"]]).long()

    @property
    def edge_type(self) -> Tensor | None:
        """An int64 copy of the edges' relations."""
        relation = self._csr.indices.get("relation")
        return None if relation is None else relation.long()

    @property
    def mask(self) -> Tensor | None:
        """A copy of which edges count; None if all do."""
        return None if self._csr.mask is None else self._csr.mask.clone()

    @property
    def nbytes(self) -> int:
        """The memory that the edges and their sorted copies take so far."""
        return self._csr.nbytes

    def prepare(self, *by: str) -> "Graph":
        """Sorts the edges now instead of on first use, and returns the graph.

        `by` names any of "target", "source", "relation", "pair" and "loops", a second copy of the
        edges for layers that add self-loops. The default is all that the graph has, with the loops
        only if it is square and untyped. Calls on a prepared graph do not sort it again, under
        `torch.compile` or capture too.
        """
        known = list(_PREPARED)[: 3 if self.num_relations is None else None]
        for name in by:
            if name not in known:
                raise ValueError(f"by must be among {known} for this graph, got {name!r}")
        for size, inferred in zip(self.size, self._inferred, strict=True):
            if inferred:
                check_inferred("edge_index", size, self.num_edges, "give the Graph its size")
        looped = self.num_relations is None and self.size[0] == self.size[1]
        _prepare(self._csr.view(ENDS, None).for_call(), [*by] or known[0 if looped else 1 :])
        return self

    def masked(self, keep: Tensor) -> "Graph":
        """A graph in which only the edges where `keep` (bool [E]) is true count, in degrees and
        extremes too. It shares this graph's sorted edges, so nothing is sorted again."""
        check_tensor("keep", keep, self.device)
        if keep.dtype != torch.bool or keep.shape != (self.num_edges,):
            found = f"{keep.dtype} {list(keep.shape)}"
            raise ValueError(f"keep must be torch.bool [{self.num_edges}], got {found}")
        keep, mask = plain_index(keep), self._csr.mask
        csr = self._csr.view(ENDS, keep.clone() if mask is None else keep & mask)
        return graph_of(csr, self._inferred)

    def to(self, device: torch.device | str | int, non_blocking: bool = False) -> "Graph":
        """The graph on `device`, as prepared as this one is."""
        with torch.inference_mode(False):
            own = self._csr
            moved = {n: i.to(device, non_blocking=non_blocking) for n, i in own.indices.items()}
            if moved["source"] is own.indices["source"]:
                return self
            if non_blocking and moved["source"].is_cpu:
                torch.accelerator.synchronize(self.device)  # the host is about to read them
            csr = CSR(moved, own.sizes, ordered=own.ordered)
            _prepare(csr, [name for name, part in _PREPARED.items() if part in own.parts])
            csr.mask = None if own.mask is None else own.mask.to(device)
            return graph_of(csr, self._inferred)

    def __getstate__(self) -> dict[str, Any]:
        # Sorted edges belong to a device and to a build, so they are made again after loading.
        return {
            "format": _PICKLE_FORMAT,
            "indices": self._csr.indices,
            "sizes": self._csr.sizes,
            "inferred": self._inferred,
            "mask": self._csr.mask,
        }

    def __setstate__(self, state: dict[str, Any]) -> None:
        if state.get("format", _PICKLE_FORMAT) != _PICKLE_FORMAT:
            raise ValueError(f"this Graph has format {state['format']}; upgrade gnnlayers")
        try:
            _check_state(state)
        except (AttributeError, KeyError, TypeError, ValueError) as error:
            raise ValueError(f"this Graph's pickle is damaged: {error}") from error
        self._csr = CSR(state["indices"], state["sizes"], mask=state["mask"])
        self._inferred = state["inferred"]

    def __repr__(self) -> str:
        relations = "" if self.num_relations is None else f", num_relations={self.num_relations}"
        masked = "" if self._csr.mask is None else ", masked"
        edges = f"num_edges={self.num_edges}{relations}{masked}"
        return f"Graph(size={self.size}, {edges}, device={self.device})"


def graph_of(csr: CSR, inferred: tuple[bool, bool] = (False, False)) -> Graph:
    """Around checked edges. `inferred` says which of its sizes layers may exceed."""
    graph = object.__new__(Graph)
    graph._csr, graph._inferred = csr, inferred
    return graph
