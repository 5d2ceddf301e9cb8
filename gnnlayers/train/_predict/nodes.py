"""Predicts the labels of a graph's nodes."""

import argparse

from torch import Tensor

from gnnlayers.train._networks import convention_of, on_nodes
from gnnlayers.train._predict.new_rows import GrownGraph
from gnnlayers.train._predict.trained import (
    Results,
    Rows,
    Trained,
    embedding_rows,
    last_layer_input,
    no_embeddings,
)


def predict_nodes(trained: Trained, args: argparse.Namespace) -> Results:
    """Of the nodes in the new table, or else of all."""
    grown, network = GrownGraph(trained, args), trained.network
    graph, convention = grown.graph, convention_of(network)
    node_type = trained.record["node_type"]
    x = trained.features(graph.features(convention))
    with last_layer_input(network, bool(args.embeddings)) as hidden:
        out = on_nodes(network, x, graph.connections(convention))

    # A user's network of format 1 does not say which type its rows are of.
    everyone = grown.names.get(node_type, range(len(out)))
    rows = grown.given.get(node_type) or range(len(everyone))
    names = [everyone[row] for row in rows]
    start = graph.starts()[node_type] if graph.joined else 0
    places = [start + row for row in rows]
    columns = trained.readable(out[places])

    def embeddings() -> Rows:
        if not isinstance(hidden[0], Tensor) or len(hidden[0]) != len(out):
            raise no_embeddings(network)
        return embedding_rows({"node": names}, hidden[0][places])

    return Results([("node", *columns), *zip(names, *columns.values(), strict=True)], embeddings)
