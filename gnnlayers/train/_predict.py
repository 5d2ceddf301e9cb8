"""`gnnlayers predict`: a checkpoint's answers, under the user's own names."""

import argparse
import csv
import difflib
import sys
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import IO, Any

import torch
from torch import Tensor

from gnnlayers import Graph
from gnnlayers.train._checkpoints import KEY, read_checkpoint, replacing
from gnnlayers.train._configs import instantiate
from gnnlayers.train._predict_graphs import graph_rows, graph_task
from gnnlayers.train.readers._tables import Table
from gnnlayers.train.readers.triples import COLUMNS
from gnnlayers.train.tasks.ranking import TripleSet

_SCORES_A_BATCH = 2**20
_FORMULA_STARTS = tuple("=+-@\t\r")


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog="gnnlayers predict", description=__doc__)
    add = parser.add_argument
    add("--ckpt_path", required=True, help="a checkpoint that `gnnlayers fit` has written")
    add("--output", type=Path, help="a CSV file to write; by default, standard output")
    add("--queries", type=Path, help="for link prediction, a table of heads and relations")
    add("--head", help="with --relation, a single query")
    add("--relation")
    add("--top_k", type=int, default=10, help="the answers to each query; by default, 10")
    add("--skip_known", action="store_true", help="leave out answers that were training triples")
    add("--graphs", type=Path, help="for whole graphs, a list of Data that torch.save wrote")
    add("--split", choices=["train", "val", "test"], help="or the data set's own; by default, test")
    add("--device", default="cuda" if torch.cuda.is_available() else "cpu")
    add("--config", "-c", help="ignored: the checkpoint holds its own")
    return parser


def _network(checkpoint: dict[str, Any], device: str) -> torch.nn.Module:
    if "network" not in checkpoint[KEY]:
        raise ValueError("ckpt_path has no config: predict needs one from `gnnlayers fit`")
    task = torch.nn.ModuleDict()
    task["network"] = instantiate(torch.nn.Module, checkpoint[KEY]["network"])
    task.load_state_dict(checkpoint["state_dict"])
    return task["network"].to(device).eval()


def _id_of(name: str, kind: str, ids: dict[str, int]) -> int:
    if name in ids:
        return ids[name]
    folded = {known.casefold(): known for known in ids}
    close = difflib.get_close_matches(name.casefold(), folded, 3)
    close = close or difflib.get_close_matches(name.casefold(), folded, 3, cutoff=0)
    nearest = ", ".join(repr(folded[match]) for match in close)
    raise ValueError(f"the {kind} {name!r} is unknown; the nearest are {nearest}")


def _queries(args: argparse.Namespace, names: dict[str, list[str]]) -> list[tuple[int, int]]:
    entities, relations = (
        {name: i for i, name in enumerate(names[kind])} for kind in ("entities", "relations")
    )

    def ids(head: str, relation: str) -> tuple[int, int]:
        return _id_of(head, "entity", entities), _id_of(relation, "relation", relations)

    if [args.head is None, args.relation is None] != [args.queries is not None] * 2:
        raise ValueError("link prediction needs either --queries FILE, or --head and --relation")
    if args.queries is None:
        return [ids(args.head, args.relation)]
    table, queries = Table(args.queries, {key: COLUMNS[key] for key in ("head", "relation")}), []
    for number, row in table.rows():
        try:
            queries.append(ids(row[table.places["head"]], row[table.places["relation"]]))
        except ValueError as error:
            raise table.error(number, str(error)) from None
    if not queries:
        raise ValueError(f"{args.queries} has no queries")
    return queries


def _answers(
    network: Any, record: dict[str, Any], queries: list[tuple[int, int]], args: argparse.Namespace
) -> Iterator[tuple[Any, ...]]:
    entities, relations = record["names"]["entities"], record["names"]["relations"]
    graph: Any = Graph(**record["inputs"]["graph"]).to(args.device)
    source, target = graph.edge_index
    triples = torch.stack([source, graph.edge_type, target], 1)
    trained = TripleSet(triples, len(entities), graph.num_relations)
    yield "head", "relation", "rank", "tail", "score", "known"
    batches = torch.tensor(queries, device=args.device).split(_SCORES_A_BATCH // len(entities) + 1)
    for batch in batches:
        scores, known = network(graph, *batch.unbind(1)), trained.answers(*batch.unbind(1))
        if scores.isnan().any():
            raise ValueError("ckpt_path gives NaN scores: its training diverged")
        scores = scores.masked_fill(known, -torch.inf) if args.skip_known else scores
        scores, tails = (t[:, : args.top_k] for t in scores.sort(stable=True, descending=True))
        columns = [t.tolist() for t in (batch, tails, scores, known.gather(1, tails))]
        for (head, relation), *best in zip(*columns, strict=True):
            for rank, (tail, score, seen) in enumerate(zip(*best, strict=True), start=1):
                if not (seen and args.skip_known):
                    yield entities[head], relations[relation], rank, entities[tail], score, seen


def _classes(network: Any, record: dict[str, Any], device: str) -> Iterator[tuple[Any, ...]]:
    def placed(value: Any) -> Any:
        if isinstance(value, dict):
            return {key: placed(item) for key, item in value.items()}
        return value.to(device).to_dense() if isinstance(value, Tensor) else value

    inputs, names = placed(record["inputs"]), record["names"]
    graph = Graph(**inputs["graph"]) if "graph" in inputs else inputs["edges"]
    chances, classes = network(inputs["x"], graph).softmax(1).max(1)
    if chances.isnan().any():
        raise ValueError("ckpt_path gives NaN scores: its training diverged")
    yield "node", "class", "probability"
    for node, (label, chance) in enumerate(zip(classes.tolist(), chances.tolist(), strict=True)):
        yield (
            (names["nodes"][node], names["classes"][label], chance)
            if names
            else (node, label, chance)
        )


def _cell(value: Any) -> Any:
    if isinstance(value, str) and value.startswith(_FORMULA_STARTS):
        return f"'{value}"  # or a spreadsheet would run it
    return f"{value:.6g}" if isinstance(value, float) else value


def _write(rows: Iterable[tuple[Any, ...]], file: IO[str]) -> None:
    writer = csv.writer(file, lineterminator="\n")
    # A spreadsheet that splits at semicolons must not find a formula inside a name.
    quoting = csv.writer(file, lineterminator="\n", quoting=csv.QUOTE_ALL)
    for row in rows:
        risky = any(isinstance(value, str) and (";" in value or "\t" in value) for value in row)
        (quoting if risky else writer).writerow(map(_cell, row))


@torch.no_grad()
def predict(arguments: list[str]) -> None:
    args = _parser().parse_args(arguments)
    if args.top_k < 1:
        raise ValueError(f"--top_k must be at least 1, got {args.top_k}")
    try:
        torch.empty(0, device=args.device)
    except (RuntimeError, AssertionError):  # the latter from a torch without CUDA
        raise ValueError(f"--device {args.device!r} is not a device of this machine") from None
    for source in filter(None, (args.ckpt_path, args.queries, args.graphs)):
        if args.output and args.output.resolve() == Path(source).resolve():
            raise ValueError(f"--output would overwrite the input {source}")
    checkpoint = read_checkpoint(args.ckpt_path)
    record, network = checkpoint[KEY], _network(checkpoint, args.device)
    task = graph_task(record)
    if task is None and (args.graphs or args.split):
        raise ValueError("ckpt_path is not of whole graphs, so it takes no --graphs or --split")
    if args.graphs and args.split:
        raise ValueError("give either --graphs or --split")
    if "entities" in record["names"]:
        rows = _answers(network, record, _queries(args, record["names"]), args)
    elif args.queries or args.head or args.relation:
        job = "classifies nodes" if task is None else "is of whole graphs"
        raise ValueError(f"ckpt_path {job}, so it takes no queries")
    elif task is not None:
        rows = graph_rows(task, network, record, args.graphs, args.split or "test", args.device)
    else:
        rows = _classes(network, record, args.device)

    if args.output is None:
        return _write(rows, sys.stdout)
    args.output.parent.mkdir(parents=True, exist_ok=True)
    # Excel takes a file for UTF-8 only if it has the byte order mark.
    with replacing(args.output, "w", encoding="utf-8-sig", newline="") as file:
        _write(rows, file)
