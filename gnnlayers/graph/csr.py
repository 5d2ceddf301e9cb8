"""`CSR`: the one form in which kernels see a graph, a `ptr` or a scatter's index."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any, TypeVar

import torch
from torch import Tensor

from gnnlayers._backend import modes
from gnnlayers.graph._cache import clear_cache
from gnnlayers.graph.build_csr import Arrays, BuildCSR, Built

Part = TypeVar("Part")

# What an operand is read by: the edge itself, or the first, second or third of a CSR's roles.
EDGE, TARGET, SOURCE, RELATION = range(4)
ENDS = "target", "source"


def _led_by(roles: tuple[Any, ...], by: int) -> tuple[Any, ...]:
    """With role `by` and the first one swapped."""
    return roles if by == TARGET else (roles[by - 1], *roles[1 : by - 1], roles[0], *roles[by:])


@dataclass(eq=False)
class CSR:
    """Edges as a sparse matrix with a row for each target. It sorts them when a kernel asks.

    Views in another direction or under a mask share the indices, and all that is built from them.
    """

    indices: dict[str, Tensor]  # int32 [E], never changed; -1 drops an edge
    sizes: dict[str, int]
    roles: tuple[str, ...] = ENDS  # the indices that serve as TARGET, SOURCE and RELATION
    ordered: tuple[str, ...] = ()  # those by which the edges came sorted, the major one first
    mask: Tensor | None = None  # bool [E]
    parts: dict[Any, Any] = field(default_factory=dict)  # `Arrays` by their roles, and the rest
    unchecked: list[tuple[BuildCSR, int]] = field(default_factory=list)  # see `check`
    private: bool = False  # see `for_call`

    @staticmethod
    def of_index(index: Tensor, rows: int, *, is_sorted: bool = False) -> "CSR":
        """Edges that have nothing but a target."""
        return CSR({"target": index}, {"target": rows}, ("target",), ("target",) * is_sorted)

    @staticmethod
    def checked(
        indices: dict[str, Tensor],
        sizes: dict[str, int],
        names: Sequence[str],
        sorts: int = 0,
        loops: bool = False,
    ) -> "CSR":
        """Of a caller's indices, whose arguments have these `names`. One native call copies them,
        makes `with_loops` if asked, and sorts by the first so many. Then it is still to `check`."""
        given = [i if i.dtype == torch.int64 else i.int() for i in indices.values()]
        counts = [*map(sizes.__getitem__, indices)]
        call = BuildCSR(given, counts, names, sorts, min(counts[:2]) if loops else None)
        built, ticket = call.build()
        checked = dict(zip(indices, built.checked, strict=True))
        unchecked = [(call, ticket)] if ticket else []
        csr = last = CSR(checked, sizes, ENDS[: len(given)], unchecked=unchecked)
        if loops:
            looped = dict(zip(indices, built.looped, strict=True))
            last = csr.parts["loops"] = CSR(looped, sizes, unchecked=unchecked)
        last._store(tuple(indices)[:2], built, ticket)
        return csr

    def check(self) -> "CSR":
        """Raises if `checked` was given a bad edge. Kernels skip such edges, so a primitive calls
        this after its launch, and the GPU works while the host waits."""
        for call, ticket in self.unchecked[:]:
            try:
                call.check(ticket)
            except ValueError:
                clear_cache()  # whose entry would keep the caller's tensor alive
                raise
            self.unchecked.clear()
        return self

    @property
    def num_edges(self) -> int:
        return self.indices[self.roles[0]].shape[0]

    def size(self, by: int) -> int:
        return self.num_edges if by == EDGE else self.sizes[self.roles[by - 1]]

    def index(self, by: int) -> Any:
        """In the edges' own order; None for EDGE."""
        return None if by == EDGE else self.indices[self.roles[by - 1]]

    @property
    def arrays(self) -> Arrays:
        if self.roles not in self.parts:
            self.prepare(TARGET)
        return self.parts[self.roles]

    @property
    def rowptr(self) -> Tensor:
        """Row i has the positions `rowptr[i]:rowptr[i + 1]`."""
        return self.arrays.rowptr

    @property
    def col(self) -> Tensor:
        """The source at each position."""
        return self.arrays.indices[SOURCE]

    @property
    def perm(self) -> Any:
        """The edge at each position; None if the edges came sorted."""
        return self.arrays.indices[EDGE]

    @property
    def T(self) -> "CSR":
        return self.view((self.roles[1], self.roles[0], *self.roles[2:]), self.mask)

    def by(self, role: int) -> "CSR":
        """With a row for each value of that role's index, which swaps places with TARGET."""
        return self if role == TARGET else self.view(_led_by(self.roles, role), self.mask)

    def view(self, roles: tuple[str, ...], mask: Tensor | None) -> "CSR":
        shared = self.parts, self.unchecked, self.private
        return CSR(self.indices, self.sizes, roles, self.ordered, mask, *shared)

    def for_call(self) -> "CSR":
        """Itself; or under tracing or capture a copy, so that what is built dies with the call."""
        on_gpu = self.indices[self.roles[0]].is_cuda
        if self.private or (modes.is_eager() and not (on_gpu and modes.stream_is_capturing())):
            return self
        copy = self.view(self.roles, self.mask)
        copy.parts, copy.private = dict(self.parts), True
        return copy

    def part(self, name: str, build: Callable[[], Part]) -> Part:
        """What `build` makes of these edges, whatever the mask, kept for as long as they are."""
        if name not in self.parts:
            self.parts[name] = build() if self.private else modes.outside_inference(build)
        return self.parts[name]

    def derived(self, name: str, build: Callable[[], "CSR"], mask: Tensor | None) -> "CSR":
        """A `part` that is a CSR, in these roles."""
        found = self.part(name, build)
        return (found.for_call() if self.private else found).view(self.roles, mask)

    def resized(self, sources: int, targets: int) -> "CSR":
        """The same edges among more nodes. Only the latest sizes are remembered."""
        sizes = {**self.sizes, "source": sources, "target": targets}
        if (found := self.parts.get("resized")) is None or found.sizes != sizes:
            found = self.parts["resized"] = CSR(self.indices, sizes, ordered=self.ordered)
        return found.for_call().view(self.roles, self.mask)

    def with_loops(self) -> "CSR":
        """These edges with their loops dropped, and then a loop at each node of both ends."""
        if "loops" in self.parts and self.mask is None and self.roles == ENDS and not self.private:
            return self.parts["loops"]
        sizes = {end: self.sizes[end] for end in ENDS}
        loops, mask = min(sizes["source"], sizes["target"]), self.mask

        def build() -> CSR:
            call = BuildCSR([self.indices[end] for end in ENDS], [*sizes.values()], loops=loops)
            looped = dict(zip(ENDS, call.build()[0].looped, strict=True))
            return CSR(looped, sizes, unchecked=self.unchecked)

        mask = None if mask is None else torch.cat([mask, mask.new_ones(loops)])
        return self.derived("loops", build, mask)

    def prepare(self, *by: int) -> "CSR":
        """Sorts by these roles. A forward call asks for those of its backward too: one launch then
        serves both, and a traced backward gets them as arguments."""
        own, missing = self.roles, []
        for role in by:
            # Reversing is `_led_by` the last role, without its call.
            roles = own if role <= TARGET else own[::-1] if role == len(own) else _led_by(own, role)
            if role != EDGE and roles not in self.parts and roles not in missing:
                missing.append(roles)
        if missing and self.private:
            self._build(missing)
        elif missing:
            modes.outside_inference(lambda: self._build(missing))
        return self

    def _build(self, missing: list[tuple[str, ...]]) -> None:
        special = *self.ordered[:1], "relation"
        unsorted = [r for r in missing if r[:1] not in self.parts and r[0] not in special]
        if unsorted:
            pair = unsorted[0][:2]
            self._sort(pair, 2 if pair[1:] in [roles[:1] for roles in unsorted] else 1)
        for roles in missing:
            self._arrays(roles)

    def _sort(self, pair: tuple[str, ...], sorts: int) -> None:
        indices, sizes = [self.indices[name] for name in pair], [self.sizes[name] for name in pair]
        is_sorted = pair[:1] == self.ordered[:1]
        self._store(pair, *BuildCSR(indices, sizes, sorts=sorts, is_sorted=is_sorted).build())

    def _store(self, pair: tuple[str, ...], built: Built, ticket: int) -> None:
        for k, rowptr in enumerate(built.rowptr):
            head = rowptr, built.work[k], ticket and ticket + k
            own = (built.perm[k], built.row[k]) if built.perm else (None, self.indices[pair[k]])
            self.parts[pair[k],] = Arrays(*head, own)
            if built.col:
                self.parts[pair[k], pair[1 - k]] = Arrays(*head, (*own, built.col[k]))

    def _arrays(self, roles: tuple[str, ...]) -> Arrays:
        if roles in self.parts:
            return self.parts[roles]
        if roles == ("relation",):
            # A relation's edges are in their targets' order, so that a target's rows stay cached.
            first, relation = self._arrays(("target",)).indices[EDGE], self.indices["relation"]
            relation = relation if first is None else relation.index_select(0, first)
            found = CSR.of_index(relation, self.sizes["relation"]).arrays
            perm, row = found.indices
            perm = perm if first is None else first.index_select(0, perm)
            self.parts[roles] = Arrays(found.rowptr, found.work, found.ticket, (perm, row))
        elif len(roles) == 1:
            self._sort(roles, 1)
        else:
            own = self._arrays(roles[:1])
            perm, index = own.indices[EDGE], self.indices[roles[1]]
            if len(roles) > 2:
                others = [self._arrays((roles[0], name)).indices[SOURCE] for name in roles[1:]]
            else:
                others = [index if perm is None else index.index_select(0, perm)]
            ticket = 0 if self.private else own.ticket  # on which a compiled call would guard
            self.parts[roles] = Arrays(own.rowptr, own.work, ticket, (*own.indices, *others))
        return self.parts[roles]

    def flatten(self) -> tuple[list[Tensor | None], list[int]]:
        """As an op's arguments, which saved programs hold. The tensors are the mask, and for each
        role its index, and then its perm, rowptr, work list and every role's index in its order,
        or None if it is not sorted. The sizes are the number of edges, and each role's."""
        tensors = [self.check().mask]
        for by, name in enumerate(self.roles, TARGET):
            tensors.append(self.indices[name])
            if (arrays := self.parts.get(_led_by(self.roles, by))) is None:
                tensors += [None] * (3 + len(self.roles))
            else:
                perm, others = arrays.indices[EDGE], arrays.indices[TARGET:]
                tensors += [perm, arrays.rowptr, arrays.work, *_led_by(others, by)]
        return tensors, [self.num_edges, *[self.sizes[name] for name in self.roles]]

    @staticmethod
    def unflatten(tensors: Sequence[Any], sizes: Sequence[int]) -> "CSR":
        roles, step = ("first", "second", "third")[: len(sizes) - 1], 3 + len(sizes)
        csr = CSR({}, dict(zip(roles, sizes[1:], strict=True)), roles, mask=tensors[0])
        for k, name in enumerate(roles):
            csr.indices[name], perm, rowptr, work, *others = tensors[1 + k * step :][:step]
            if rowptr is not None:
                led = _led_by(tuple(others), k + 1)
                csr.parts[name,] = Arrays(rowptr, work, 0, (perm, led[0]))
                csr.parts[_led_by(roles, k + 1)] = Arrays(rowptr, work, 0, (perm, *led))
        return csr

    @property
    def nbytes(self) -> int:
        sizes, pending = {}, list[Any]([self])
        while pending:
            if isinstance(item := pending.pop(), (tuple, list)):
                pending += item
            elif isinstance(item, CSR):
                pending += [item.mask, *item.indices.values(), *item.parts.values()]
            elif isinstance(item, Tensor):
                sizes[id(item)] = item.nbytes  # a tensor may be in several parts
        return sum(sizes.values())
