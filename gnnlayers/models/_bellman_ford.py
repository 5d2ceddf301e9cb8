"""What NBFNet and ULTRA share: layers that carry a query from its source, and then a score."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from gnnlayers import Graph
from gnnlayers._backend import check_tensor, modes
from gnnlayers.graph import CSR, as_ids, typed_csr
from gnnlayers.models._paths import heaviest_paths
from gnnlayers.models._pruning import PrunedLayers, Queries, can_prune, may_pay

_HOST_BYTES = 2**30  # for scoring; a GPU gives a quarter of its memory
_STATES_AT_ONCE = 10  # the most that a layer holds


class Explanation(NamedTuple):
    """A path from a query's source to an answer. `relations[i]` leads on from `entities[i]`."""

    weight: float
    entities: list[int]
    relations: list[int]


class Encoded(NamedTuple):
    """G relations that are asked for."""

    vector: Tensor  # [G, D]
    relations: Tensor | None = None  # [G, R, D], for layers that project them


def score_head(channels: int) -> nn.Module:
    """The MLP of a state and its query."""
    joined = 2 * channels
    return nn.Sequential(nn.Linear(joined, joined), nn.ReLU(), nn.Linear(joined, 1))


def run_layers(
    layers: Sequence[Any],
    graph: Graph,
    source: Tensor,
    query: Tensor,
    residual: bool = True,
    weights: Sequence[Tensor | None] | None = None,
) -> Tensor:
    """Every query's final state at every node, [B, N, D]."""
    batch = torch.arange(source.shape[0], device=source.device)
    boundary = query.new_zeros(source.shape[0], graph.size[0], query.shape[1])
    state = boundary.index_put_((batch, source), query)
    for layer, weight in zip(layers, weights or [None] * len(layers), strict=True):
        update = layer(state, query, boundary, graph, edge_weight=weight)
        state = update + state if residual else update
    return state


@contextmanager
def _projecting(layers: Sequence[Any], relations: Tensor | None) -> Iterator[None]:
    """Lends the layers their relations, which would otherwise keep a step's tensors alive."""
    takers = [] if relations is None else layers
    for layer in takers:
        layer.relation = relations
    try:
        yield
    finally:
        for layer in takers:
            layer.relation = None


class BellmanFord(nn.Module):
    """Scores an entity by the paths that lead to it from a query's source."""

    residual = True
    prune: bool | None = None

    def _entity_model(self) -> Any:
        """What has the `layers` and the `mlp`."""
        raise NotImplementedError

    def _num_relations(self, graph: Graph) -> int:
        raise NotImplementedError

    def _encode(self, graph: Graph, relation: Tensor) -> Encoded:
        raise NotImplementedError

    def forward(
        self,
        graph: Graph,
        source: Tensor,
        relation: Tensor,
        candidates: Tensor | None = None,
        *,
        edge_weight: Tensor | None = None,
    ) -> Tensor:
        """Scores the answers to `B` queries `(source, relation, ?)`, as logits.

        Without gradients, it takes as many of the queries at a time as fit in memory.

        Args:
            graph: The known triples.
            source: Integers [B].
            relation: Integers [B].
            candidates: Integers [B, K], the entities to score; by default, all N.
            edge_weight: [E], or [num_layers, E] for each layer apart. Its gradient says how much a
                score rests on an edge.

        Returns:
            [B, K] or [B, N].
        """
        if not isinstance(graph, Graph):
            raise TypeError(f"graph must be a Graph, got {type(graph).__name__}")
        nodes, device = graph.size[0], graph.device
        source = as_ids("source", source, (None,), nodes, device)
        relation = as_ids("relation", relation, source.shape, self._num_relations(graph), device)
        if candidates is not None:
            candidates = as_ids("candidates", candidates, (source.shape[0], None), nodes, device)
        whole = torch.is_grad_enabled() or not modes.can_read(source)
        if whole or len(source) <= (size := self._queries_that_fit(graph)):
            return self._scores(graph, source, relation, candidates, edge_weight)

        order, parts = relation.argsort(stable=True), []  # like queries share their work
        for some in order.split(size):
            own = None if candidates is None else candidates[some]
            parts.append(self._scores(graph, source[some], relation[some], own, edge_weight))
        return torch.cat(parts)[order.argsort()]

    def _queries_that_fit(self, graph: Graph) -> int:
        room, model = _HOST_BYTES, self._entity_model()
        if graph.device.type == "cuda":
            room = torch.cuda.get_device_properties(graph.device).total_memory // 4
        row = model.layers[0].input_dim * next(self.parameters(), torch.empty(0)).element_size()
        rows = max(graph.size[0], self._num_relations(graph), 1)
        return max(room // (_STATES_AT_ONCE * rows * row), 1)

    def _scores(
        self,
        graph: Graph,
        source: Tensor,
        relation: Tensor,
        candidates: Tensor | None,
        edge_weight: Tensor | None,
    ) -> Tensor:
        model = self._entity_model()
        if edge_weight is None and self._prunes(graph, source, candidates):
            state, query = self._pruned(graph, source, relation, candidates)
        else:
            query, relations = self._encode(graph, relation)
            with _projecting(model.layers, relations):
                weights = self._weights(edge_weight)
                state = run_layers(model.layers, graph, source, query, self.residual, weights)
            if candidates is not None:
                batch = torch.arange(source.shape[0], device=source.device)
                state = state[batch[:, None], candidates]
        return model.mlp(torch.cat([state, query[:, None].expand_as(state)], 2)).squeeze(2)

    def _prunes(self, graph: Graph, source: Tensor, candidates: Tensor | None) -> bool:
        if not (modes.is_eager() and modes.can_read(source)):
            return False
        if not (may_pay(graph, len(source)) if self.prune is None else self.prune):
            return False
        asked = source if candidates is None else candidates
        return asked.numel() > 0 and can_prune(self._entity_model().layers)

    def _pruned(
        self, graph: Graph, source: Tensor, relation: Tensor, candidates: Tensor | None
    ) -> tuple[Tensor, Tensor]:
        """The candidates' final states, and the queries' vectors."""
        layers = self._entity_model().layers
        kinds, kind = relation.unique(return_inverse=True)
        vector, given = self._encode(graph, kinds)
        with _projecting(layers, given):
            relations = [layer._relations(vector, len(vector), vector) for layer in layers]
        queries = Queries(source, kind, vector)
        pruned = PrunedLayers(layers, self.residual, self._messages(graph), queries, relations)
        return pruned.final_states(candidates), vector[kind]

    def _messages(self, graph: Graph) -> CSR:
        """The edges, in the direction of the layers' messages."""
        size, relations = (graph.size[0],) * 2, self._num_relations(graph)
        return typed_csr("graph", graph, None, size, relations, graph.device, "source", self._back)

    @property
    def _back(self) -> bool:
        return self._entity_model().layers[0].flow == "target_to_source"

    def _weights(self, edge_weight: Tensor | None) -> list[Tensor | None]:
        layers = len(self._entity_model().layers)
        if edge_weight is not None:
            check_tensor("edge_weight", edge_weight)
        if edge_weight is None or edge_weight.dim() != 2:
            return [edge_weight] * layers
        if edge_weight.shape[0] != layers:
            raise ValueError(
                f"edge_weight must have shape [E] or [{layers}, E], got {list(edge_weight.shape)}"
            )
        return list(edge_weight)

    @torch.inference_mode(False)
    @torch.enable_grad()
    def explain(
        self, graph: Graph, source: int, relation: int, answers: Sequence[int], num_paths: int = 3
    ) -> list[list[Explanation]]:
        """The paths on which each answer's score rests most, the heaviest first.

        A path's weight is the sum, over its edges, of the score's gradient by that edge's weight in
        the layer that crosses it (Zhu et al., 2021). A path visits no entity twice. The search
        keeps `num_paths` paths to each entity after each layer, so it may miss a heavier one.
        """
        if num_paths < 1:
            raise ValueError(f"num_paths must be at least 1, got {num_paths}")
        if not len(answers):
            return []
        like, depth = next(self.parameters()), len(self._entity_model().layers)
        weights = like.new_ones(depth, graph.num_edges).requires_grad_()
        asked = (torch.tensor([ids], device=graph.device) for ids in (source, relation, [*answers]))
        (scores,) = self(graph, *asked, edge_weight=weights)

        edge_index, edge_type = graph.edge_index, graph.edge_type
        assert edge_type is not None
        if self._back:  # a message that runs against an edge follows its inverse
            count = self._num_relations(graph)
            edge_index, edge_type = edge_index.flip(0), (edge_type + count // 2) % count
        found = []
        for answer, score in zip(answers, scores, strict=True):
            (gradients,) = torch.autograd.grad(score, weights, retain_graph=True)
            paths = heaviest_paths(edge_index, gradients, source, answer, num_paths)
            found.append(
                [
                    Explanation(w, [source, *edge_index[1, p].tolist()], edge_type[p].tolist())
                    for w, p in paths
                ]
            )
        return found
