"""Predicts the labels of whole graphs: new molecules, saved graphs, or a split of the data set."""

import argparse
import pickle
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch_geometric.data import Data
from torch_geometric.data.data import DataEdgeAttr, DataTensorAttr
from torch_geometric.data.storage import GlobalStorage

from gnnlayers.loader import DataLoader
from gnnlayers.models._encoder import Features
from gnnlayers.nn import global_mean_pool
from gnnlayers.train._assembly import make_data
from gnnlayers.train._networks import as_floats, is_pygs, on_graphs
from gnnlayers.train._predict.trained import (
    Results,
    Rows,
    Trained,
    embedding_rows,
    last_layer_input,
    no_embeddings,
)
from gnnlayers.train._report import warn
from gnnlayers.train.data._graph_summary import summarize
from gnnlayers.train.readers._molecules import name_columns, read_molecules
from gnnlayers.train.readers._roles import listing
from gnnlayers.train.readers.options import MoleculeTable


class _Items(NamedTuple):
    subject: str  # for messages
    names: dict[str, list[Any]]  # the columns that say which item a row is about
    graphs: Any
    has_graph: np.ndarray  # for each item


def predict_graphs(trained: Trained, args: argparse.Namespace) -> Results:
    if sum(given is not None for given in (args.graphs, args.molecules, args.split)) > 1:
        raise ValueError("give one of --molecules, --graphs and --split")
    if args.molecules:
        items = _molecules(trained, args.molecules)
    elif args.graphs:
        graphs = _load_graphs(args.graphs)
        items = _Items(
            "--graphs", {"graph": [*range(len(graphs))]}, graphs, np.ones(len(graphs), bool)
        )
    else:
        items = _split(trained, args.split or "test")
    found, kinds = summarize(items.subject, items.graphs), trained.record["inputs"]
    _check_fits(items.subject, "x", found.x, kinds["x"])
    _check_fits(items.subject, "edge_attr", found.edge_attr, kinds["edge_attr"])
    out, vectors = _run(trained, items.graphs, bool(args.embeddings))

    columns = trained.readable(out)
    values, nothing = zip(*columns.values(), strict=True), [None] * len(columns)
    rows = [
        (*names, *(next(values) if has_graph else nothing))
        for *names, has_graph in zip(*items.names.values(), items.has_graph, strict=True)
    ]

    def embeddings() -> Rows:
        kept = np.flatnonzero(items.has_graph)
        names = {column: [own[row] for row in kept] for column, own in items.names.items()}
        return embedding_rows(names, torch.cat(vectors))

    return Results([(*items.names, *columns), *rows], embeddings)


def _run(trained: Trained, graphs: Any, embed: bool) -> tuple[Tensor, list[Tensor]]:
    network, kinds, outs, vectors = trained.network, trained.record["inputs"], [], []
    size = trained.record["config"]["data"]["init_args"].get("batch_size", 128)
    with last_layer_input(network, embed) as hidden:
        for batch in DataLoader(graphs, size, device=trained.device):
            batch = as_floats(batch, **kinds) if is_pygs(type(network)) else batch
            outs.append(on_graphs(network, batch).reshape(batch.num_graphs, -1))
            if not embed:
                continue
            if not isinstance(own := hidden[0], Tensor):
                raise no_embeddings(network)
            by_node = len(own) != batch.num_graphs
            vectors.append(global_mean_pool(own, batch.batch, batch.num_graphs) if by_node else own)
    return torch.cat(outs), vectors


def _molecules(trained: Trained, path: Path) -> _Items:
    if "elements" not in trained.record:
        raise ValueError("ckpt_path was not trained on a table of molecules: use --graphs")
    about = trained.record["tables"]["molecules"]
    table, molecules = read_molecules(trained.source(path, MoleculeTable, about, label=None), {})
    seen = set(trained.record["elements"])
    odd = [not seen.issuperset(graph.x[:, 0].tolist()) for graph in molecules.graphs]
    if lines := table.lines[molecules.parsed][odd].tolist():
        warn(f"{path}: no training molecule had one of the elements on the lines {listing(lines)}")
    names = {role: cells.to_pylist() for role, cells in name_columns(table).items()}
    return _Items("--molecules", names, molecules.graphs, molecules.parsed)


def _split(trained: Trained, split: str) -> _Items:
    data: Any = make_data(trained.record["config"], trained.record)
    if split not in data._graphs:
        raise ValueError(f"--split {split}: this data set has no such graphs")
    ids = data._ids[split]
    return _Items("dataset", data._item_names(ids), data._graphs[split], np.ones(len(ids), bool))


def _load_graphs(path: Path) -> list[Data]:
    cure = "write it with torch.save(list_of_data_objects, path)"
    try:
        with torch.serialization.safe_globals([DataEdgeAttr, DataTensorAttr, GlobalStorage]):
            graphs = torch.load(path, map_location="cpu", weights_only=True)
    except (RuntimeError, EOFError, KeyError, IndexError, pickle.UnpicklingError) as error:
        raise ValueError(f"--graphs {str(path)!r} is damaged or holds more: {cure}") from error
    if not isinstance(graphs, list) or not graphs or not all(isinstance(g, Data) for g in graphs):
        raise ValueError(f"--graphs {str(path)!r} is no list of graphs: {cure}")
    return graphs


def _check_fits(subject: str, name: str, found: Features, trained: Features) -> None:
    if isinstance(found, list) and isinstance(trained, list) and len(found) == len(trained):
        for column, (count, known) in enumerate(zip(found, trained, strict=True)):
            if count > known:
                raise ValueError(
                    f"{subject} has the category {count - 1} in column {column} of {name}, but "
                    f"ckpt_path knows only those below {known}"
                )
    elif found != trained and trained != 0:
        kind = "float" if isinstance(trained, int) else "integer"
        width = trained if isinstance(trained, int) else len(trained)
        raise ValueError(f"{subject} must have {name} with {width} {kind} columns, like ckpt_path")
