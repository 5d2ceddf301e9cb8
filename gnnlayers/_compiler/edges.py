"""The graph of one `propagate`: which tensors are its indices, and how many nodes its ends have."""

from typing import Any

import torch
from torch import Tensor

from gnnlayers._backend import modes
from gnnlayers.graph import CSR, RELATION, SOURCE, TARGET, as_csr, cached, index_csr, typed_csr

_ROWS = {SOURCE: 0, TARGET: 1}  # whatever the layer's flow


def _is_reached(index: Tensor, row: int | None, nodes: int) -> Tensor | None:
    index = index if row is None else index[row]
    found = index.new_zeros(nodes, dtype=torch.bool).index_fill_(0, index.long(), True)
    return None if modes.can_read(found) and found.all() else found


class Edges:
    def __init__(self, edge_index: Tensor) -> None:
        self.edge_index, self.count = edge_index, edge_index.shape[1]
        self.device, self._step = edge_index.device, edge_index.stride(1)
        first, gap = edge_index.data_ptr(), edge_index.stride(0) * edge_index.itemsize
        self._roles = {first + row * gap: role for role, row in _ROWS.items()}  # by their addresses
        self._version = None if edge_index.is_inference() else edge_index._version
        self.hooks = modes.saved_tensors_hooks()
        self.sizes: dict[int, int] = {}  # as the first gather or scatter by each role finds them
        self.relation: Tensor | None = None
        self.siblings: Any = []  # the results that share a backward; None once the call is over
        self._built: dict[Any, CSR] = {}
        self._reached: dict[int, Tensor | None] = {}

    def role_of(self, index: Any, dim: int = 0) -> int | None:
        """Of a row of `edge_index`, perhaps broadcast so that its edges lie along `dim`."""
        edges = self.edge_index
        if type(index) is not Tensor or index.dtype != edges.dtype or index.layout != torch.strided:
            return None
        role = self._roles.get(index.data_ptr())
        if role is None or (self._version is not None and edges._version != self._version):
            return None
        steps = [*zip(index.shape, index.stride(), strict=True)]
        if steps[dim : dim + 1] != [(self.count, self._step)]:
            return None
        return (
            None
            if any(size > 1 and step for size, step in steps[:dim] + steps[dim + 1 :])
            else role
        )

    def has(self, role: int, nodes: int) -> bool:
        """Whether that end can have so many. An op that says otherwise is left to torch."""
        return nodes > 0 and self.sizes.setdefault(role, nodes) == nodes

    def takes_relation(self, index: Tensor, rows: int) -> bool:
        """A call may look up tables by one more index, as by `edge_type`."""
        is_index = type(index) is Tensor and index.dtype in (torch.int64, torch.int32)
        if not is_index or index.shape != (self.count,) or index.device != self.edge_index.device:
            return False
        if self.relation is None and 0 < rows < self.count:
            self.relation, self.sizes[RELATION] = index, rows
        return index is self.relation and self.sizes[RELATION] == rows

    def index(self, role: int) -> Tensor:
        return (
            self.edge_index[_ROWS[role]]
            if self.relation is None or role != RELATION
            else self.relation
        )

    @property
    def has_both_ends(self) -> bool:
        return SOURCE in self.sizes and TARGET in self.sizes

    def csr(self, typed: bool = False) -> CSR:
        """In the roles that a leaf names. It needs both ends."""
        if typed not in self._built:
            given, size = self.edge_index, (self.sizes[SOURCE], self.sizes[TARGET])
            if typed:
                found = typed_csr(
                    "edge_index",
                    given,
                    self.relation,
                    size,
                    self.sizes[RELATION],
                    given.device,
                    "x",
                )
            else:
                found = as_csr("edge_index", given, size, given.device, "x")
            self._built[typed] = found
        return self._built[typed]

    def csr_by(self, role: int) -> CSR:
        """With a row for each value of that index."""
        if self.has_both_ends:
            return self.csr(role == RELATION).by(role)
        name, index = "edge_index" if role != RELATION else "index", self.index(role)
        return index_csr(name, index, (self.count,), self.sizes[role], index.device)

    def divisor(self, role: int, dtype: torch.dtype) -> Tensor:
        """Of a mean: each node's edges at that end, and at least 1."""
        adj = self.csr_by(role).check()
        name = f"divisor by {adj.roles[0]} in {dtype}"
        return adj.part(name, lambda: adj.rowptr.diff().clamp_(min=1).to(dtype))

    def reached(self, role: int) -> Tensor | None:
        """Which nodes have an edge at that end; None if all are known to."""
        if role not in self._reached:
            arguments = _ROWS.get(role), self.sizes[role]
            index = self.relation if role == RELATION else self.edge_index
            self._reached[role] = cached(_is_reached, [index], *arguments, device=self.device)
        return self._reached[role]
