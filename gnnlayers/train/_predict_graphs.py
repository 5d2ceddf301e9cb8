"""`gnnlayers predict` for the tasks on whole graphs."""

import pickle
import pkgutil
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch
from torch_geometric.data import Data
from torch_geometric.data.data import DataEdgeAttr, DataTensorAttr
from torch_geometric.data.storage import GlobalStorage

from gnnlayers.loader import DataLoader
from gnnlayers.train._configs import instantiate
from gnnlayers.train.data._graph_summary import Features, summarize
from gnnlayers.train.data.graph_set import GraphSetData
from gnnlayers.train.tasks.graph_prediction import _GraphTask


def graph_task(record: dict[str, Any]) -> type[_GraphTask] | None:
    """The checkpoint's task, if it is one on whole graphs."""
    if not {"x", "edge_attr"} <= record["inputs"].keys():
        return None
    return pkgutil.resolve_name(record["config"]["model"]["class_path"])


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


def graph_rows(
    task: type[_GraphTask],
    network: torch.nn.Module,
    record: dict[str, Any],
    file: Path | None,
    split: str,
    device: str,
) -> Iterator[tuple[Any, ...]]:
    """Of the graphs in `file`, or else of a split of the data set that was trained on."""
    config = record["config"]["data"]
    if file is not None:
        subject, graphs = "--graphs", _load_graphs(file)
        ids = list(range(len(graphs)))
    else:
        data = instantiate(GraphSetData, config)
        if split not in data._graphs:
            raise ValueError(f"--split {split}: this data set has no such graphs")
        subject, graphs, ids = "dataset", data._graphs[split], data._ids[split]
    found = summarize(subject, graphs)
    _check_fits(subject, "x", found.x, record["inputs"]["x"])
    _check_fits(subject, "edge_attr", found.edge_attr, record["inputs"]["edge_attr"])

    loader = DataLoader(graphs, config["init_args"].get("batch_size", 128), device=device)
    out = torch.cat([task._predict(network, batch) for batch in loader])
    if out.isnan().any():
        raise ValueError(f"ckpt_path gives NaN: its training diverged, or {subject} holds NaN")
    columns = task._readable(out)
    yield "graph", *columns
    yield from zip(ids, *(column.tolist() for column in columns.values()), strict=True)
