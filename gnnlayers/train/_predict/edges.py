"""Predicts the best targets for sources, or the best sources for targets."""

import argparse
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

from gnnlayers.train._networks import convention_of, node_vectors
from gnnlayers.train._predict.names import Names
from gnnlayers.train._predict.new_rows import GrownGraph
from gnnlayers.train._predict.trained import (
    SCORES_A_BATCH,
    Results,
    Rows,
    Trained,
    best_answers,
    embedding_rows,
)
from gnnlayers.train.readers._roles import ID, SOURCE, Role, stem
from gnnlayers.train.readers._tables import Table
from gnnlayers.train.readers.options import EdgeTable
from gnnlayers.train.tasks.ranking import EdgeSet


def predict_edges(trained: Trained, args: argparse.Namespace) -> Results:
    """For the queries; or else for the sources in the new tables; or else for all."""
    if sum(given is not None for given in (args.queries, args.head, args.tail)) > 1:
        raise ValueError("give one of --queries, --head and --tail")
    grown, convention = GrownGraph(trained, args), convention_of(trained.network)
    graph, edge_type = grown.graph, trained.record["edge_type"]
    x = trained.features(graph.features(convention))
    z = node_vectors(trained.network, x, graph.connections(convention))

    # The network's graph lacks the held-out edges, which the user has all the same.
    held_out = trained.record["held_out"].long().to(z.device)
    known = torch.cat([graph.edges[edge_type].index, held_out], 1)
    asking, answering = edge_type[0], edge_type[2]
    if one_type := asking == answering:
        known = torch.cat([known, known.flip(0)], 1)
    if for_sources := args.tail is not None:
        asking, answering, known = answering, asking, known.flip(0)
    names = Names(asking, grown.names[asking])
    if args.queries is not None:
        asked = _read_queries(trained, args, names)
    elif (single := args.tail if for_sources else args.head) is not None:
        asked = [names.id_of(single)]
    else:
        asked = list(dict.fromkeys(grown.given.get(asking) or range(len(names.names))))

    def answers() -> Iterator[tuple[Any, ...]]:
        own, others = z[graph.rows_of(asking)], z[graph.rows_of(answering)]
        edges = EdgeSet(known, (len(own), len(others)))
        yield "source", "rank", "target", "score", "known"
        for batch in torch.tensor(asked, device=z.device).split(SCORES_A_BATCH // len(others) + 1):
            scores: Tensor = own[batch] @ others.T
            if one_type:
                scores.scatter_(1, batch[:, None], -torch.inf)
            best = best_answers(scores, edges.targets_of(batch), args.top_k, args.skip_known)
            for query, found in zip(batch.tolist(), best, strict=True):
                for rank, answer, score, seen in found:
                    ends = names.names[query], grown.names[answering][answer]
                    source, target = reversed(ends) if for_sources else ends
                    yield source, rank, target, score, seen

    def embeddings() -> Rows:
        types = [key for key, own in grown.names.items() for _ in own]
        nodes = [name for own in grown.names.values() for name in own]
        return embedding_rows(({"type": types} if graph.typed else {}) | {"node": nodes}, z)

    only_vectors = args.embeddings and not (args.output or args.queries or args.head or args.tail)
    return Results(None if only_vectors else answers(), embeddings)


def _read_queries(trained: Trained, args: argparse.Namespace, names: Names) -> list[int]:
    """A column of sources, under any name that they have had."""
    edge_type = trained.record["edge_type"]
    about = trained.record.get("tables", {}).get("edges", {}).get(edge_type, {"key": "data.edges"})
    column = about.get("options", {}).get("source") or "source"
    source = trained.source(args.queries, EdgeTable, about, source=None, header=None, features=[])
    role = Role((stem(column), stem(names.noun), *SOURCE.tiers, *ID.tiers))
    table, asked = Table(source, {"source": role}), []
    if not len(table):
        raise ValueError(f"{args.queries} has no queries")
    for line, name in zip(table.lines.tolist(), table["source"].to_pylist(), strict=True):
        try:
            asked.append(names.id_of(name))
        except ValueError as error:
            raise source.error(line, str(error)) from None
    return asked
