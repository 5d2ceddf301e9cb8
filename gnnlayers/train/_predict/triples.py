"""Answers queries on a knowledge graph, for tails or for heads."""

import argparse
from collections.abc import Iterator
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch_geometric.nn.kge import KGEModel

from gnnlayers import Graph
from gnnlayers.models import ULTRA, Explanation
from gnnlayers.train._networks import on_queries
from gnnlayers.train._predict.names import Names
from gnnlayers.train._predict.trained import (
    SCORES_A_BATCH,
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
    if args.paths and not hasattr(trained.network, "explain"):
        network = type(trained.network).__name__
        raise ValueError(f"--paths: {network} does not score by paths, as NBFNet and ULTRA do")
    entities, relations, graph = _graph(trained, args)
    names = Names("entity", entities), Names("relation", relations)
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


def _graph(trained: Trained, args: argparse.Namespace) -> tuple[list[str], list[str], Graph]:
    """The training graph with any new triples, after its entities and its relations."""
    stored, names = trained.record["inputs"]["graph"], trained.record["names"]
    entities, relations = list(names["entities"]), list(names["relations"])
    if args.triples is None:
        return entities, relations, Graph(**stored).to(args.device)
    table = checked_triples(trained.source(args.triples, TripleTable, _about(trained)))
    new = places(table["relation"], relations) < 0
    if not isinstance(trained.network, ULTRA):
        cause = "ckpt_path was not trained on the relation {cell}; ULTRA takes new ones"
        table.check(new, cause, table["relation"])
    relations += table["relation"].filter(new).unique().to_pylist()
    for end in "head", "tail":
        new = places(table[end], entities) < 0
        if {"num_entities", "num_nodes"} & trained.record["network"]["init_args"].keys():
            cause = "{cell} is new, but this network knows only the entities that it was trained on"
            table.check(new, f"{cause}; NBFNet takes new ones", table[end])
        entities += table[end].filter(new).unique().to_pylist()

    ids = [places(table[end], entities) for end in ("head", "tail")]
    added = torch.from_numpy(np.stack([*ids, places(table["relation"], relations)]))
    old = torch.vstack([stored["edge_index"], stored["edge_type"]])
    head, tail, kind = named = torch.cat([old[:, old[2] < len(names["relations"])], added], 1)
    edges = torch.cat([named, torch.stack([tail, head, kind + len(relations)])], 1).unique(dim=1)
    graph = Graph(edges[:2], len(entities), edges[2], 2 * len(relations))
    return entities, relations, graph.to(args.device)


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
    reasons = [f"{name}_{i + 1}" for i in range(args.paths) for name in ("path", "weight")]
    yield "head", "relation", "rank", "tail", "score", "known", *reasons
    for batch in torch.tensor(queries, device=args.device).split(SCORES_A_BATCH // size + 1):
        scores = on_queries(network, graph, *batch.unbind(1))
        best = best_answers(scores, given.answers(*batch.unbind(1)), args.top_k, args.skip_known)
        for (asked, relation), answers in zip(batch.tolist(), best, strict=True):
            for_heads, kind = divmod(relation, len(relations.names))
            paths: list[list[Explanation]] = [[] for _ in answers]
            if args.paths:
                found = [answer for _, answer, _, _ in answers]
                paths = network.explain(graph, asked, relation, found, args.paths)
            for (rank, answer, score, seen), own in zip(answers, paths, strict=True):
                head, tail = (answer, asked) if for_heads else (asked, answer)
                triple = entities.names[head], relations.names[kind], rank, entities.names[tail]
                cells = [
                    c for path in own for c in (_worded(path, entities, relations), path.weight)
                ]
                yield *triple, score, seen, *cells, *[None] * (len(reasons) - len(cells))


def _worded(path: Explanation, entities: Names, relations: Names) -> str:
    """As in `Ann -[works at]-> Acme <-[works at]- Bo`, where each arrow is a known triple."""
    words = [entities.names[path.entities[0]]]
    for relation, entity in zip(path.relations, path.entities[1:], strict=True):
        inverse, kind = divmod(relation, len(relations.names))
        arrow = "<-[{}]-" if inverse else "-[{}]->"
        words += [arrow.format(relations.names[kind]), entities.names[entity]]
    return " ".join(words)


def _embeddings(network: Any, graph: Graph, entities: list[str]) -> Rows:
    vectors: Tensor
    if isinstance(network, KGEModel):
        vectors = network.node_emb.weight
    elif hasattr(network, "embed"):
        vectors = network.embed(graph)
    else:
        raise no_embeddings(network)
    return embedding_rows({"entity": entities}, vectors)
