"""A checkpoint's predictions for its own data or for new rows, under the data's own names."""

import argparse
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

import torch

from gnnlayers.train._checkpoints import read_checkpoint
from gnnlayers.train._predict.edges import predict_edges
from gnnlayers.train._predict.graphs import predict_graphs
from gnnlayers.train._predict.nodes import predict_nodes
from gnnlayers.train._predict.output import write
from gnnlayers.train._predict.pretrained import pretrained_checkpoint
from gnnlayers.train._predict.trained import Results, Trained
from gnnlayers.train._predict.triples import predict_triples


class _Job(NamedTuple):
    run: Callable[[Trained, argparse.Namespace], Results]
    does: str
    options: str


_QUERIES = "queries head tail skip_known"
_JOBS = {
    "triples": _Job(predict_triples, "predicts triples", f"{_QUERIES} relation triples paths"),
    "edges": _Job(predict_edges, "predicts edges", f"{_QUERIES} nodes edges"),
    "nodes": _Job(predict_nodes, "predicts nodes' labels", "nodes edges"),
    "graphs": _Job(predict_graphs, "is of whole graphs", "graphs molecules split"),
}


def _parser() -> argparse.ArgumentParser:
    epilog = "A key of a table, as in --data.nodes.decimal , overrides the checkpoint's."
    parser = argparse.ArgumentParser("gnnlayers predict", description=__doc__, epilog=epilog)
    add = parser.add_argument
    add("--ckpt_path", help="a checkpoint that `gnnlayers fit` has written")
    add(
        "--output",
        type=Path,
        help="a .csv, .tsv, .xlsx or .parquet to write; by default, standard output",
    )
    add("--embeddings", type=Path, help="another such file, for the nodes' or graphs' vectors")
    add("--nodes", action="append", metavar="[TYPE=]FILE", help="a table of new or changed nodes")
    add("--edges", action="append", metavar="[TYPE=]FILE", help="a table of new edges")
    add("--triples", type=Path, help="a table of triples to add to a knowledge graph")
    add("--queries", type=Path, help="for triples or edges, a table of queries")
    add("--head", help="a single query, for this one's tails; for triples, with --relation")
    add("--tail", help="a single query, for this one's heads")
    add("--relation")
    add("--top_k", type=int, default=10, help="the answers to each query; by default, 10")
    add("--skip_known", action="store_true", help="leave out answers that the graph has")
    add("--paths", type=int, default=0, help="for NBFNet and ULTRA, the paths behind each answer")
    add("--molecules", type=Path, help="a table of SMILES")
    add("--graphs", type=Path, help="for whole graphs, a list of Data that torch.save wrote")
    add("--split", choices=["train", "val", "test"], help="or the data set's own; by default, test")
    add("--device", default="cuda" if torch.cuda.is_available() else "cpu")
    add("--config", "-c", help="without a checkpoint: a pretrained network's, such as ultra")
    add("--model.network.weights", dest="weights", help="in place of that config's")
    return parser


def _parse(arguments: list[str]) -> tuple[argparse.Namespace, dict[str, str]]:
    """The options, and the tables' keys."""
    keys, rest, words = {}, [], iter(arguments)
    for word in words:
        if word.startswith("--data."):
            key, equals, value = word[2:].partition("=")
            keys[key] = value if equals else next(words, "")
        else:
            rest.append(word)
    return _parser().parse_args(rest), keys


def _check(args: argparse.Namespace) -> None:
    if args.top_k < 1:
        raise ValueError(f"--top_k must be at least 1, got {args.top_k}")
    if args.paths < 0:
        raise ValueError(f"--paths must be at least 0, got {args.paths}")
    if args.ckpt_path and args.weights:
        raise ValueError("--ckpt_path has weights of its own: leave out --model.network.weights")
    try:
        torch.empty(0, device=args.device)
    except (RuntimeError, AssertionError):  # the latter from a torch without CUDA
        raise ValueError(f"--device {args.device!r} is not a device of this machine") from None
    tables = [*(args.nodes or []), *(args.edges or [])]
    tables += [table.partition("=")[2] for table in tables]
    used = [args.ckpt_path, args.weights, *tables]
    used += [args.queries, args.graphs, args.molecules, args.triples]
    for option in "output", "embeddings":
        path = getattr(args, option)
        for source in filter(None, used) if path else ():
            if path.resolve() == Path(source).resolve():
                raise ValueError(f"--{option} would overwrite {source}")
        used.append(path)


@torch.no_grad()
def predict(arguments: list[str]) -> None:
    args, keys = _parse(arguments)
    _check(args)
    checkpoint = read_checkpoint(args.ckpt_path) if args.ckpt_path else pretrained_checkpoint(args)
    trained = Trained(checkpoint, args.device, keys)
    job = _JOBS[trained.record["subject"]]
    others = {name for other in _JOBS.values() for name in other.options.split()}
    for name in sorted(others.difference(job.options.split())):
        if getattr(args, name):
            raise ValueError(f"ckpt_path {job.does}, so it takes no --{name}")
    results = job.run(trained, args)
    if args.embeddings:
        write(results.embeddings(), args.embeddings)
    if results.predictions is not None:
        write(results.predictions, args.output)
