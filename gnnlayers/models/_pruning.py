"""NBFNet's layers, computed only where they matter. The results are those of the plain loop.

After l layers, a node more than l hops from a query's source knows nothing of that source. Its
state is the *background*, which is computed once for all queries whose layers have the same
relations. And with l layers to go, a node more than l hops from every candidate is not needed.

So the first layers are *shared*, the last ones *narrowed*, and any between them run on everything.
"""

from collections.abc import Sequence
from itertools import combinations_with_replacement
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.nn import functional

from gnnlayers import _primitives
from gnnlayers._backend import modes, why_unserved
from gnnlayers._primitives import Epilogue, Message, Operand
from gnnlayers.graph import CSR, RELATION, SOURCE, TARGET, Graph, count_below
from gnnlayers.nn import GeneralizedRelationalConv

# Times, in units of one edge of a layer that runs on everything.
_NODE_COST = 8
_PICKED_EDGE_COST = 5
_PICKED_NODE_COST = 16
# Of a layer that picks at all, by whether it is on a GPU, which then waits for the host.
_PICKING_COST = {False: 30_000, True: 12_000_000}


class Queries(NamedTuple):
    """B queries of G kinds. Those of one kind differ only in their sources."""

    source: Tensor  # [B]
    kind: Tensor  # [B]
    vector: Tensor  # [G, D], which starts at the source


class Plan(NamedTuple):
    """How many layers at the start are shared, and how many at the end are narrowed."""

    shared: int
    narrowed: int


class _Wanted(NamedTuple):
    """Some pairs of a node and a query, each numbered `node * B + query`."""

    mask: Tensor  # bool [N, B]
    pairs: int
    edges: int  # that lead into them, masked ones included


class _Picked(NamedTuple):
    """States of their own for some pairs."""

    pairs: Tensor
    places: Tensor  # [N * B], each pair's row, or -1
    rows: Tensor


class _States(NamedTuple):
    """Each query's state at each node that is still needed."""

    background: Tensor | None  # [K, N, D]
    block: Tensor  # [B], each query's background
    picked: _Picked | None = None

    def table(self) -> Tensor:
        """The picked rows, and then the background's."""
        parts = [] if self.picked is None else [self.picked.rows]
        parts += [] if self.background is None else [self.background.flatten(0, 1)]
        return parts[0] if len(parts) == 1 else torch.cat(parts)

    def places(self, node: Tensor, query: Tensor) -> Tensor:
        """Where the `table` has these queries' states at these nodes."""
        picked: Any = self.picked
        own = picked and picked.places.take(query.add(node, alpha=len(self.block)))
        if self.background is None:
            return own
        shared = node.add(self.block.take(query), alpha=self.background.shape[1])
        return shared if picked is None else own.where(own >= 0, shared + len(picked.rows))

    def whole(self) -> Tensor:
        """[B, N, D]."""
        assert self.background is not None
        if self.picked is None:
            return self.background
        node, query = _split(self.picked.pairs, len(self.block))
        return self.background[self.block].index_put_((query, node), self.picked.rows)


def _split(pairs: Tensor, batch: int) -> tuple[Tensor, Tensor]:
    return pairs // batch, pairs % batch


def _rows_at(table: Tensor, places: Tensor) -> Tensor:
    """As `table[places]`, with a gradient that takes fewer launches."""
    found = _primitives.gather(CSR.of_index(places.flatten().int(), len(table)), table)
    return found.view(*places.shape, table.shape[1])


def can_prune(layers: Sequence[Any]) -> bool:
    """Whether each layer is ours, treats its rows one by one, and has nobody watching it."""
    return all(
        type(layer) is GeneralizedRelationalConv
        and type(layer.linear) is nn.Linear
        and (layer.layer_norm is None or type(layer.layer_norm) is nn.LayerNorm)
        and layer.activation is functional.relu
        and layer.flow == layers[0].flow
        and not modes.are_hooked([*layer.modules()])
        for layer in layers
    )


def may_pay(graph: Graph, queries: int) -> bool:
    """Whether a whole layer is so much work that picking could save some."""
    one = graph.num_edges + _NODE_COST * graph.size[0]
    is_large = queries * one > _PICKING_COST[graph.device.type == "cuda"]
    return is_large and why_unserved(graph.device) is None


def _within_hops(adj: CSR, nodes: Tensor, hops: int) -> Tensor:
    """For 0 to `hops`, which nodes are at most so far from a query's [B, K]: bool [*, N, B]."""
    last = torch.zeros(adj.size(TARGET), len(nodes), device=nodes.device).scatter_(0, nodes.T, 1)
    reached = last.new_empty(hops + 1, *last.shape, dtype=torch.bool)
    for hop, marks in enumerate(reached):
        if hop:
            ones = Message("copy", Operand(last, SOURCE))
            last = _primitives.spmm(adj, ones, "sum", Epilogue(addend=last)).clamp_(max=1)
        marks.copy_(last)
    return reached


def choose_plan(shared: list[float], whole: float, narrowed: list[float]) -> Plan:
    """The cheapest, from each layer's cost in each of the three ways."""

    def cost(ends: tuple[int, int]) -> float:
        first, last = ends
        return sum(shared[:first]) + whole * (last - first) + sum(narrowed[last:])

    first, last = min(combinations_with_replacement(range(len(shared) + 1), 2), key=cost)
    return Plan(first, len(shared) - last)


class PrunedLayers:
    """One batch of queries on its way through the layers.

    Args:
        adj: The graph, in the direction of the layers' messages.
        relations: Each layer's, [G, R, D].
    """

    def __init__(
        self,
        layers: Sequence[GeneralizedRelationalConv],
        residual: bool,
        adj: CSR,
        queries: Queries,
        relations: Sequence[Tensor],
    ) -> None:
        self._layers, self._residual, self._adj = layers, residual, adj
        self._queries, self._relations = queries, relations
        self._batch, self._nodes = len(queries.source), adj.size(TARGET)
        self._degree, self._lengths = _primitives.degrees(adj), adj.rowptr.diff()
        self._start = queries.vector[queries.kind]
        self._scalers = _primitives.degree_scalers(self._degree, queries.vector.dtype)
        self._everyone = torch.arange(self._batch, device=queries.source.device)
        self._sources = queries.source * self._batch + self._everyone  # as pairs
        self._kept = adj.mask if adj.mask is None or adj.perm is None else adj.mask[adj.perm]
        self._backgrounds = self._count_backgrounds()

    def _count_backgrounds(self) -> list[int]:
        """After each layer: one, until a layer's relations tell the kinds of queries apart."""
        counts: list[int] = []
        for layer in self._layers:
            # The first layer's input is 0, and so is a product with it.
            blind = not counts and layer.message_func != "transe"
            differs = (layer.dependent or layer.project_relations) and not blind
            counts.append(len(self._queries.vector) if differs else max(counts, default=1))
        return counts

    def final_states(self, candidates: Tensor | None) -> Tensor:
        """[B, K, D] for candidates [B, K], or [B, N, D]."""
        (source, kind, vector), everyone = self._queries, self._everyone
        depth = len(self._layers)
        changed, needed = self._changed_and_needed(candidates)
        plan = self._plan(changed, needed)

        zeros = vector.new_zeros(1, self._nodes, vector.shape[1])
        first = _Picked(self._sources, self._places(self._sources), self._start)
        states = _States(zeros, torch.zeros_like(kind), first)
        for i in range(plan.shared):
            block = kind if self._backgrounds[i] > 1 else states.block
            picked = self._picked(i, states, changed[i])
            states = _States(self._background(i, states), block, picked)

        if between := range(plan.shared, depth - plan.narrowed):
            state = states.whole()
            boundary = torch.zeros_like(state).index_put_((everyone, source), self._start)
            for i in between:
                state = self._layer(i, state, self._relations[i][kind], boundary)
            states = _States(state, everyone)

        for i in range(depth - plan.narrowed, depth):
            states = _States(None, everyone, self._picked(i, states, needed[i]))
        if candidates is None:
            return states.whole()
        asker = everyone[:, None].expand_as(candidates)
        return _rows_at(states.table(), states.places(candidates, asker))

    def _changed_and_needed(self, candidates: Tensor | None) -> tuple[list[_Wanted], list[_Wanted]]:
        """After each layer, the needed states that are not the background's; and all that are
        needed. Without candidates, the second list is empty. Only this waits for a GPU."""
        adj, depth = self._adj.view(self._adj.roles[:2], self._adj.mask), len(self._layers)
        masks = _within_hops(adj, self._queries.source[:, None], depth)[1:]
        if candidates is not None:
            needed = _within_hops(adj.T, candidates, depth - 1).flip(0)
            masks = torch.cat([masks & needed, needed])
        queries = masks.sum(2, dtype=torch.int32).long()
        counts = torch.stack([queries, queries * self._lengths], 1).sum(2).tolist()
        found = [_Wanted(mask, *own) for mask, own in zip(masks, counts, strict=True)]
        return found[:depth], found[depth:]

    def _plan(self, changed: list[_Wanted], needed: list[_Wanted]) -> Plan:
        def cost(wanted: _Wanted) -> float:
            fixed = _PICKING_COST[wanted.mask.is_cuda]
            return fixed + _PICKED_EDGE_COST * wanted.edges + _PICKED_NODE_COST * wanted.pairs

        one = self._adj.num_edges + _NODE_COST * self._nodes
        shared = [count * one + cost(changed[i]) for i, count in enumerate(self._backgrounds)]
        narrowed = [*map(cost, needed)] or [torch.inf] * len(changed)
        return choose_plan(shared, self._batch * one, narrowed)

    def _layer(self, i: int, state: Tensor, relation: Tensor, boundary: Tensor) -> Tensor:
        update = self._layers[i]._step(self._adj, state, relation, boundary)
        return update + state if self._residual else update

    def _background(self, i: int, states: _States) -> Tensor:
        assert states.background is not None
        state = states.background.expand(self._backgrounds[i], -1, -1)
        return self._layer(i, state, self._relations[i][: len(state)], state.new_zeros(state.shape))

    def _places(self, pairs: Tensor) -> Tensor:
        places = pairs.new_full((self._nodes * self._batch,), -1, dtype=torch.int32)
        numbers = torch.arange(len(pairs), dtype=torch.int32, device=pairs.device)
        return places.scatter_(0, pairs, numbers)

    def _picked(self, i: int, states: _States, wanted: _Wanted) -> _Picked:
        """Layer i on a graph of its own, whose targets are the wanted pairs. Its sources are those
        too, and then all of the `states`."""
        pairs = wanted.mask.flatten().nonzero_static(size=wanted.pairs)[:, 0]
        places, relations = self._places(pairs), self._relations[i]
        if not wanted.pairs:
            return _Picked(pairs, places, self._start[:0])
        (node, query), table = _split(pairs, self._batch), states.table()
        own = _rows_at(table, states.places(node, query))

        row, position = self._incoming(node, wanted.edges)
        asker, indices = query.index_select(0, row), self._adj.arrays.indices
        sender = states.places(indices[SOURCE].take(position), asker) + wanted.pairs
        kinds = self._queries.kind.take(asker)
        types = indices[RELATION].take(position).add(kinds, alpha=relations.shape[1])
        edges = {"target": row, "source": sender.int(), "relation": types.int()}
        operands = torch.cat([own, table]), relations.flatten(0, 1)
        sizes = dict(zip(edges, map(len, (own, *operands)), strict=True))
        mask = None if self._kept is None else self._kept.take(position)
        adj = CSR(edges, sizes, (*edges,), ("target",), mask)

        # A source that is not wanted lands in the last row.
        boundary = self._start.new_zeros(wanted.pairs + 1, own.shape[1])
        boundary = boundary.index_put_((places.take(self._sources),), self._start)[:-1]
        degree, scalers = self._degree.take(node), self._scalers.index_select(0, node)
        input, relation = (each[None] for each in operands)
        (update,) = self._layers[i]._step(
            adj, input, relation, boundary[None], degree=degree, scalers=scalers
        )
        return _Picked(pairs, places, update + own if self._residual else update)

    def _incoming(self, nodes: Tensor, edges: int) -> tuple[Tensor, Tensor]:
        """For each edge into one of `nodes`: that one's place in them, and the edge's position."""
        ends = self._lengths.take(nodes).cumsum(0)
        row, shifts = (
            count_below(ends, edges, or_equal=True),
            self._adj.rowptr[1:].take(nodes) - ends,
        )
        return row, shifts.index_select(0, row) + torch.arange(edges, device=row.device)
