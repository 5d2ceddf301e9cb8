"""Answers queries on a knowledge graph, for tails or for heads."""

import argparse
from collections.abc import Iterator
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch_geometric.nn.kge import KGEModel

from gnnlayers import Graph
from gnnlayers.train._networks import on_queries
from gnnlayers.train._predict.names import SCORES_A_BATCH, Names
from gnnlayers.train._predict.trained import (
    Results,
    Rows,
    Trained,
    best_answers,
    embedding_rows,
    no_embeddings,
)
from gnnlayers.train.data._edge_tables import places
from gnnlayers.train.readers._roles import HEAD, RELATION, TAIL
from gnnlayers.train.readers._tables import Table
from gnnlayers.train.readers.options import TripleTable
from gnnlayers.train.readers.triples import ROLES, checked_triples
from gnnlayers.train.tasks.ranking import TripleSet

_ASKED = "", "?"


def predict_triples(trained: Trained, args: argparse.Namespace) -> Results:
    entities, graph = _graph(trained, args)
    names = Names("entity", entities), Names("relation", trained.record["names"]["relations"])
    embeddings = partial(_embeddings, trained.network, graph, entities)
    single = args.head, args.relation, args.tail
    if args.embeddings and not (args.queries or any(single)):
        return Results(None, embeddings)
    if args.queries and not any(single):
        queries = _read_queries(trained, args, *names)
    elif not args.queries and args.relation and (args.head is None) != (args.tail is None):
        queries = [_query(args.head or "", args.relation, args.tail or "", *names)]
    else:
        raise ValueError(
            "link prediction needs either --queries FILE, or --head and --relation, "
            "or --tail and --relation"
        )
    return Results(_answers(trained.network, graph, queries, args, *names), embeddings)


def _about(trained: Trained) -> dict[str, Any]:
    return trained.record.get("tables", {}).get("triples", {"key": "data.triples"})


def _graph(trained: Trained, args: argparse.Namespace) -> tuple[list[str], Graph]:
    """The training graph with any new triples, and its entities."""
    stored, names = trained.record["inputs"]["graph"], trained.record["names"]
    if args.triples is None:
        return names["entities"], Graph(**stored).to(args.device)
    table = checked_triples(trained.source(args.triples, TripleTable, _about(trained)))
    relation = places(table["relation"], names["relations"])
    table.check(relation < 0, "ckpt_path was not trained on the relation {cell}", table["relation"])
    entities = list(names["entities"])
    for end in "head", "tail":
        new = places(table[end], entities) < 0
        if {"num_entities", "num_nodes"} & trained.record["network"]["init_args"].keys():
            cause = "{cell} is new, but this network knows only the entities that it was trained on"
            table.check(new, f"{cause}; NBFNet takes new ones", table[end])
        entities += table[end].filter(new).unique().to_pylist()

    head, tail = (torch.from_numpy(places(table[end], entities)) for end in ("head", "tail"))
    forward = torch.stack([head, tail, torch.from_numpy(relation)])
    backward = torch.stack([tail, head, forward[2] + len(names["relations"])])
    old = torch.vstack([stored["edge_index"], stored["edge_type"]])
    edges = torch.cat([old, forward, backward], 1).unique(dim=1)
    return entities, Graph(edges[:2], len(entities), edges[2], stored["num_relations"]).to(
        args.device
    )


def _query(
    head: str, relation: str, tail: str, entities: Names, relations: Names
) -> tuple[int, int]:
    """A query for heads is one for the tails of the inverse relation."""
    if head in _ASKED and tail not in _ASKED:
        return entities.id_of(tail), relations.id_of(relation) + len(relations.names)
    return entities.id_of(head), relations.id_of(relation)


def _read_queries(
    trained: Trained, args: argparse.Namespace, entities: Names, relations: Names
) -> list[tuple[int, int]]:
    unnamed = dict.fromkeys([*ROLES, "header"])
    source = trained.source(args.queries, TripleTable, _about(trained), **unnamed)
    table = Table(
        source,
        {"head": HEAD.optional(), "relation": RELATION, "tail": TAIL.optional()},
        unnamed=[["head", "relation"], [*ROLES]],
    )
    if not len(table):
        raise ValueError(f"{args.queries} has no queries")
    table.require("relation")
    if len(table.roles) < 2:
        raise ValueError(f"{args.queries} must have a column of heads or of tails")
    columns = [
        table[role].to_pylist() if role in table.roles else [""] * len(table) for role in ROLES
    ]
    queries = []
    for line, head, relation, tail in zip(table.lines, *columns, strict=True):
        try:
            queries.append(_query(head, relation, tail, entities, relations))
        except ValueError as error:
            raise source.error(line, str(error)) from None
    return queries


def _answers(
    network: Any,
    graph: Any,
    queries: list[tuple[int, int]],
    args: argparse.Namespace,
    entities: Names,
    relations: Names,
) -> Iterator[tuple[Any, ...]]:
    (source, target), size = graph.edge_index, len(entities.names)
    given = TripleSet(torch.stack([source, graph.edge_type, target], 1), size, graph.num_relations)
    yield "head", "relation", "rank", "tail", "score", "known"
    for batch in torch.tensor(queries, device=args.device).split(SCORES_A_BATCH // size + 1):
        scores, known = (
            on_queries(network, graph, *batch.unbind(1)),
            given.answers(*batch.unbind(1)),
        )
        best = best_answers(scores, known, args.top_k, args.skip_known)
        for (asked, relation), answers in zip(batch.tolist(), best, strict=True):
            for_heads, kind = divmod(relation, len(relations.names))
            for rank, answer, score, seen in answers:
                head, tail = (answer, asked) if for_heads else (asked, answer)
                yield (
                    entities.names[head],
                    relations.names[kind],
                    rank,
                    entities.names[tail],
                    score,
                    seen,
                )


def _embeddings(network: Any, graph: Graph, entities: list[str]) -> Rows:
    vectors: Tensor
    if isinstance(network, KGEModel):
        vectors = network.node_emb.weight
    elif hasattr(network, "embed"):
        vectors = network.embed(graph)
    else:
        raise no_embeddings(network)
    return embedding_rows({"entity": entities}, vectors)
