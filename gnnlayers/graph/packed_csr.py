"""The CSRs of a packed data set. A batch's CSR is its graphs' CSRs end to end."""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from gnnlayers._backend import core
from gnnlayers.graph.build_csr import UNSPLIT, Arrays
from gnnlayers.graph.csr import CSR, ENDS, SOURCE, TARGET
from gnnlayers.graph.packed import Field, Selection, write_fields

_CHUNK = 256  # the longest row that a GPU does not split; see csrc/common/csr.h


class PackedCSR(NamedTuple):
    """Edges that are checked and sorted, by each of their roles."""

    edges: int  # their counter
    counters: dict[str, int]  # of each role's rows
    fields: dict[tuple[str, str], Field]  # by their role and their name
    split: frozenset[str]  # the roles that have a row longer than a chunk

    @staticmethod
    def of_edges(edge_index: Tensor, edges: int, ends: dict[str, int], size: Any) -> "PackedCSR":
        """`edge_index` is that of the whole data set as one batch, on the host and in range."""
        source, target = edge_index.int()
        whole = CSR({"target": target, "source": source}, {"target": size[1], "source": size[0]})
        whole.prepare(TARGET, SOURCE)
        fields = {}
        for role, other in (ENDS, ENDS[::-1]):
            arrays = whole.parts[role, other]
            perm, row, col = arrays.indices
            named = {
                "index": (whole.indices[role], ends[role]),
                "perm": (perm, edges),
                "row": (row, ends[role]),
                "col": (col, ends[other]),
            }
            for name, (values, by) in named.items():
                fields[role, name] = Field(values, torch.int32, edges, (by,), relative=True)
            fields[role, "rowptr"] = _rowptr_field(arrays.rowptr, ends[role], edges)
        return PackedCSR(edges, ends, fields, _split_roles(fields))

    @staticmethod
    def of_batch(ptr: Tensor, nodes: int, graphs: int) -> "PackedCSR":
        """Of a `batch` vector, whose edges run from the nodes to their graphs."""
        fields = {
            ("target", "index"): Field(None, torch.int32, nodes, (graphs,)),
            ("target", "rowptr"): _rowptr_field(ptr.int(), graphs, nodes),
        }
        return PackedCSR(nodes, {"target": graphs}, fields, _split_roles(fields))

    def placed(self, place: Callable[[Field], Field]) -> "PackedCSR":
        return self._replace(fields={key: place(field) for key, field in self.fields.items()})

    def gather(self, selection: Selection, sizes: dict[str, int]) -> CSR | None:
        """The batch's CSR; None if the caller's `sizes` are not the batch's."""
        totals, device = selection.totals, selection.tables.device
        edges, on_gpu = totals[self.edges], device.type == "cuda"
        if sizes != {role: totals[counter] for role, counter in self.counters.items()}:
            return None
        if max(edges, *sizes.values()) > core.MOST_ROWS:
            return None
        # The work lists come first in the buffer, where they are aligned.
        fields, lengths = {}, []
        for role, rows in sizes.items():
            if on_gpu and role not in self.split:
                fields[role, "work"] = self.fields[role, "rowptr"]._replace(lists_work=True)
                lengths.append(core.work_length(rows, edges))
        fields.update(self.fields)
        lengths += [totals[field.counter] + field.closed for field in self.fields.values()]
        buffer = torch.empty(sum(lengths), dtype=torch.int32, device=device)
        *outs, no_work = buffer.unsafe_split_with_sizes([*lengths, 0])
        write_fields([*fields.values()], selection, outs)

        found = dict(zip(fields, outs, strict=True))
        roles = ENDS[: len(sizes)]
        indices = {role: found[role, "index"] for role in roles}
        csr = CSR(indices, sizes, roles, ordered=roles if len(roles) == 1 else ())
        for role, other in zip(roles, roles[::-1], strict=True):
            own = found.get((role, "perm")), found.get((role, "row"), indices[role])
            arrays = Arrays(found[role, "rowptr"], found.get((role, "work"), no_work), UNSPLIT, own)
            if on_gpu and role in self.split:  # where its chunks end depends on the whole batch
                listed = CSR.of_index(own[1], sizes[role], is_sorted=True).arrays
                arrays = listed._replace(indices=own)
            csr.parts[role,] = arrays
            if other != role:
                csr.parts[role, other] = arrays._replace(indices=(*own, found[role, "col"]))
        return csr


def _rowptr_field(rowptr: Tensor, rows: int, edges: int) -> Field:
    return Field(rowptr, torch.int32, rows, (edges,), closed=True, relative=True)


def _split_roles(fields: dict[tuple[str, str], Any]) -> frozenset[str]:
    rowptrs = {role: field.source for (role, name), field in fields.items() if name == "rowptr"}
    return frozenset(role for role, rowptr in rowptrs.items() if (rowptr.diff() > _CHUNK).any())
