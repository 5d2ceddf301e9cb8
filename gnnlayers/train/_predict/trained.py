"""A checkpoint, made ready for predicting."""

from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any, NamedTuple

import jsonargparse
import torch
from torch import Tensor, nn
from torch_geometric.nn import Linear, MessagePassing

from gnnlayers.train._assembly import make_network
from gnnlayers.train._checkpoints import KEY
from gnnlayers.train._networks import NodeIds, with_learned_vectors
from gnnlayers.train.data._targets import Target
from gnnlayers.train.readers._roles import listing
from gnnlayers.train.readers._source import Source

SCORES_A_BATCH = 2**20
_OF_ONE_FILE = "delimiter", "encoding", "sheet"  # a new file may be saved in another way

Rows = Iterable[tuple[Any, ...]]  # the header first


class Results(NamedTuple):
    predictions: Rows | None
    embeddings: Callable[[], Rows]


class Trained:
    """Its record, and its network on a device.

    Args:
        keys: Overrides of the tables' options, such as {"data.nodes.decimal": ","}.
    """

    def __init__(self, checkpoint: dict[str, Any], device: str, keys: dict[str, str]) -> None:
        self.record, self.device, self._keys = checkpoint[KEY], device, keys
        if "network" not in self.record or "subject" not in self.record:
            raise ValueError("ckpt_path has no config: predict needs one from `gnnlayers fit`")
        task = nn.ModuleDict({"network": make_network(self.record["network"])})
        if (ids := checkpoint["state_dict"].get("ids.weight")) is not None:
            task["ids"] = NodeIds(*ids.shape)
        task.load_state_dict(checkpoint["state_dict"])
        self._task = task.to(device).eval()
        self.network, self.target = task["network"], Target(**self.record["target"])

        tables = self.record.get("tables", {})
        about = [*tables.get("nodes", {}).values(), *tables.get("edges", {}).values()]
        about += [tables[name] for name in ("triples", "molecules") if name in tables]
        known = [table["key"] for table in about if table.get("key")] or ["data.triples"]
        for key in keys:
            if key.rpartition(".")[0] not in known:
                raise ValueError(f"--{key} is no key of ckpt_path's tables, {listing(known)}")

    def features(self, x: Any) -> Any:
        """With the nodes' learned vectors."""
        return with_learned_vectors(self._task, x)

    def source(self, path: str | Path, kind: type, about: dict[str, Any], **changes: Any) -> Source:
        """A new table that is like one in `about`, but for the changes and the user's keys."""
        key, parser = about["key"], jsonargparse.ArgumentParser(exit_on_error=False)
        parser.add_class_arguments(kind, key)
        options = about.get("options", {}) | dict.fromkeys(_OF_ONE_FILE) | changes
        parser.set_defaults({f"{key}.{name}": value for name, value in options.items()})
        own = [
            f"--{name}={value}" for name, value in self._keys.items() if name.startswith(f"{key}.")
        ]
        try:
            options = parser.parse_args(own)[key].as_dict()
        except jsonargparse.ArgumentError as error:
            raise ValueError(str(error)) from None
        return Source(Path(path), kind(**options), key, self.record["verbatim"])

    def readable(self, out: Tensor) -> dict[str, list[Any]]:
        """The columns that stand for a network's outputs on nodes or graphs."""
        check_finite(out)
        target, objective = self.target, self.record["objective"]
        if objective == "classes":
            chances, best = (values.tolist() for values in out.softmax(1).max(1))
            classes = [target.classes[i] for i in best] if target.classes else best
            return {"class": classes, "probability": chances}
        name = "value" if objective == "numbers" else "probability"
        values = target.restored(out) if objective == "numbers" else out.sigmoid()
        suffixes = target.columns or range(out.size(1))
        names = [f"{name}_{suffix}" for suffix in suffixes] if out.size(1) > 1 else [name]
        return dict(zip(names, values.T.tolist(), strict=True))


def check_finite(out: Tensor) -> None:
    if out.isnan().any():
        raise ValueError("ckpt_path gives NaN scores: its training diverged, or an input is NaN")


@contextmanager
def last_layer_input(network: nn.Module, wanted: bool) -> Iterator[list[Any]]:
    """After each call of the network, the list holds what its last layer was given."""
    found: list[Any] = [None]

    def note(module: nn.Module, inputs: tuple[Any, ...]) -> None:
        found[0] = inputs[0] if inputs else None

    with ExitStack() as hooks:
        for layer in _layers(network) if wanted else ():
            hooks.enter_context(layer.register_forward_pre_hook(note))
        yield found


def _layers(module: nn.Module) -> Iterator[nn.Module]:
    if isinstance(module, MessagePassing | nn.Linear | Linear):
        yield module
    else:
        for child in module.children():
            yield from _layers(child)


def embedding_rows(names: dict[str, list[Any]], vectors: Tensor) -> Rows:
    check_finite(vectors)
    yield *names, *(f"embedding_{i}" for i in range(vectors.size(1)))
    for *own, vector in zip(*names.values(), vectors.cpu(), strict=True):
        yield *own, *vector.tolist()


def no_embeddings(network: nn.Module) -> ValueError:
    return ValueError(f"--embeddings: {type(network).__name__} has no one vector for each item")


def best_answers(
    scores: Tensor, known: Tensor, top_k: int, skip_known: bool
) -> Iterator[list[tuple[int, int, float, bool]]]:
    """For each row of scores, the best ones' (rank, column, score, known). -inf is no answer."""
    check_finite(scores)
    scores = scores.masked_fill(known, -torch.inf) if skip_known else scores
    scores, best = (t[:, :top_k] for t in scores.sort(stable=True, descending=True))
    for row in zip(best.tolist(), scores.tolist(), known.gather(1, best).tolist(), strict=True):
        answers = enumerate(zip(*row, strict=True), start=1)
        yield [(rank, i, score, seen) for rank, (i, score, seen) in answers if score > -torch.inf]
