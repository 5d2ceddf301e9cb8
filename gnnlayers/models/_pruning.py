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
from gnnlayers._backend import modes
from gnnlayers._primitives import Message, Operand
from gnnlayers.graph import CSR, RELATION, SOURCE, TARGET
from gnnlayers.nn import GeneralizedRelationalConv

# Times, in units of one edge of a layer that runs on everything.
_NODE_COST = 8
_PICKED_EDGE_COST = 5
_PICKED_NODE_COST = 16
_PICKING_COST = 30_000  # of a layer that picks at all


class Queries(NamedTuple):
    """B queries of G kinds. Those of one kind differ only in their sources."""

    source: Tensor  # [B]
    kind: Tensor  # [B]
    vector: Tensor  # [G, D], which starts at the source


class Plan(NamedTuple):
    """How many layers at the start are shared, and how many at the end are narrowed."""

    shared: int
    narrowed: int


class _Picked(NamedTuple):
    """States of their own for some pairs of a node and a query, numbered `node * B + query`."""

    pairs: Tensor  # sorted
    rows: Tensor


class _States(NamedTuple):
    """Each query's state at each node that is still needed."""

    background: Tensor | None  # [K, N, D]
    block: Tensor  # [B], each query's background
    picked: _Picked | None = None

    def at(self, pairs: Tensor) -> Tensor:
        """[*pairs.shape, D]."""
        shared: Any = None
        if self.background is not None:
            node, query = _split(pairs, len(self.block))
            rows = self.block[query] * self.background.shape[1] + node
            shared = functional.embedding(rows, self.background.flatten(0, 1))
        if self.picked is None or not len(self.picked.pairs):
            return shared
        place = torch.searchsorted(self.picked.pairs, pairs).clamp(max=len(self.picked.pairs) - 1)
        own = functional.embedding(place, self.picked.rows)
        is_picked = self.picked.pairs[place] == pairs
        return own if shared is None else own.where(is_picked[..., None], shared)

    def whole(self) -> Tensor:
        """[B, N, D]."""
        assert self.background is not None
        if self.picked is None:
            return self.background
        node, query = _split(self.picked.pairs, len(self.block))
        return self.background[self.block].index_put_((query, node), self.picked.rows)


def _split(pairs: Tensor, batch: int) -> tuple[Tensor, Tensor]:
    return pairs // batch, pairs % batch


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


def _within_hops(adj: CSR, start: Tensor, hops: int) -> list[Tensor]:
    """For 0 to `hops`, which nodes are at most so far from those of `start`: bool [N, B]."""
    reached = [start]
    for _ in range(hops):
        ones = Operand(reached[-1].float(), SOURCE)
        reached.append(reached[-1] | (_primitives.spmm(adj, Message("copy", ones)) > 0))
    return reached


def _marked(nodes: Tensor, size: int) -> Tensor:
    """[size, B], from each query's nodes [B, K]."""
    return nodes.new_zeros(size, len(nodes), dtype=torch.bool).scatter_(0, nodes.T, True)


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
        self._degree = _primitives.degrees(adj)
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
        source, kind, vector = self._queries
        depth, everyone = len(self._layers), torch.arange(self._batch, device=source.device)
        changed, needed = self._changed_and_needed(candidates)
        plan = self._plan(changed, needed)

        pairs, order = (source * self._batch + everyone).sort()
        zeros = vector.new_zeros(1, self._nodes, vector.shape[1])
        states = _States(zeros, torch.zeros_like(kind), _Picked(pairs, vector[kind[order]]))
        for i in range(plan.shared):
            block = kind if self._backgrounds[i] > 1 else states.block
            picked = self._picked(i, states, changed[i])
            states = _States(self._background(i, states), block, picked)

        if between := range(plan.shared, depth - plan.narrowed):
            state = states.whole()
            boundary = torch.zeros_like(state).index_put_((everyone, source), vector[kind])
            for i in between:
                state = self._layer(i, state, self._relations[i][kind], boundary)
            states = _States(state, everyone)

        for i in range(depth - plan.narrowed, depth):
            states = _States(None, everyone, self._picked(i, states, needed[i]))
        if candidates is None:
            return states.whole()
        return states.at(candidates * self._batch + everyone[:, None])

    def _changed_and_needed(self, candidates: Tensor | None) -> tuple[list[Tensor], list[Tensor]]:
        """After each layer, bool [N, B]: the needed states that are not the background's; and all
        that are needed. Without candidates, the second list is empty."""
        adj, depth = self._adj.view(self._adj.roles[:2], self._adj.mask), len(self._layers)
        near = _within_hops(adj, _marked(self._queries.source[:, None], self._nodes), depth)[1:]
        if candidates is None:
            return near, []
        needed = _within_hops(adj.T, _marked(candidates, self._nodes), depth - 1)[::-1]
        return [a & b for a, b in zip(near, needed, strict=True)], needed

    def _plan(self, changed: list[Tensor], needed: list[Tensor]) -> Plan:
        by_node = _PICKED_EDGE_COST * self._degree.long() + _PICKED_NODE_COST
        costs = [(mask.count_nonzero(1) * by_node).sum() for mask in (*changed, *needed)]
        picking, depth = (torch.stack(costs) + _PICKING_COST).tolist(), len(changed)
        one = self._adj.num_edges + _NODE_COST * self._nodes
        shared = [count * one + picking[i] for i, count in enumerate(self._backgrounds)]
        return choose_plan(shared, self._batch * one, picking[depth:] or [torch.inf] * depth)

    def _layer(self, i: int, state: Tensor, relation: Tensor, boundary: Tensor) -> Tensor:
        update = self._layers[i]._step(self._adj, state, relation, boundary)
        return update + state if self._residual else update

    def _background(self, i: int, states: _States) -> Tensor:
        assert states.background is not None
        state = states.background.expand(self._backgrounds[i], -1, -1)
        return self._layer(i, state, self._relations[i][: len(state)], state.new_zeros(state.shape))

    def _picked(self, i: int, states: _States, wanted: Tensor) -> _Picked:
        """Layer i on a graph of its own, whose first nodes are the wanted pairs. The others are the
        pairs that send them messages."""
        source, kind, vector = self._queries
        pairs = wanted.flatten().nonzero()[:, 0]
        if not len(pairs):
            return _Picked(pairs, vector[:0])
        node, query = _split(pairs, self._batch)
        row, edge = self._incoming(node)
        asker, relations = query[row], self._relations[i]
        senders, column = (self._adj.index(SOURCE)[edge].long() * self._batch + asker).unique(
            return_inverse=True
        )
        state = states.at(torch.cat([pairs, senders]))

        types = kind[asker] * relations.shape[1] + self._adj.index(RELATION)[edge]
        indices = {"target": row, "source": column + len(pairs), "relation": types}
        relations = relations.flatten(0, 1)
        sizes = {"target": len(state), "source": len(state), "relation": len(relations)}
        adj = CSR({k: v.int() for k, v in indices.items()}, sizes, (*indices,), ("target",))
        (at_source,) = (node == source[query]).nonzero(as_tuple=True)
        boundary = torch.zeros_like(state).index_put_((at_source,), vector[kind[query[at_source]]])

        scalers = _primitives.degree_scalers(self._degree, state.dtype)[node]
        operands = state[None], relations[None], boundary[None]
        (update,) = self._layers[i]._step(adj, *operands, scalers=scalers)
        return _Picked(pairs, update + state[: len(pairs)] if self._residual else update)

    def _incoming(self, nodes: Tensor) -> tuple[Tensor, Tensor]:
        """For each unmasked edge into one of `nodes`: that one's place in them, and the edge."""
        adj, rowptr = self._adj, self._adj.rowptr.long()
        counts = rowptr.diff()[nodes]
        row = torch.repeat_interleave(counts)
        offsets = rowptr[nodes] - (counts.cumsum(0) - counts)
        position = offsets[row] + torch.arange(len(row), device=row.device)
        edge = position if adj.perm is None else adj.perm[position].long()
        if adj.mask is None:
            return row, edge
        kept = adj.mask[edge]
        return row[kept], edge[kept]
