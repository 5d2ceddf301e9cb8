"""ULTRA, which answers queries on any knowledge graph with one set of weights."""

import os
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from gnnlayers import Graph, ops
from gnnlayers.models._bellman_ford import BellmanFord, Encoded, run_layers, score_head
from gnnlayers.nn import GeneralizedRelationalConv

__all__ = ["ULTRA"]

# By Galkin, Yuan, Mostafa, Tang and Zhu, under the MIT license.
_FOLDER = (
    "https://raw.githubusercontent.com/DeepGraphLearning/ULTRA/"
    "427966ad8ed60420eef034063d44f3153addff90/ckpts"
)
_CHECKSUMS = {
    "ultra_3g": "fdedc01b0045fc089d2ad5da08569466b7b221691fe978a18e91082bbb133c18",
    "ultra_4g": "48a046e708adf5632d87c30eacae01f5f51466b2301effdc2cb42358d22854e0",
}
# An edge's kind, by whether the shared entity is the first relation's tail, and the second's.
_KINDS = (0, 2), (3, 1)


class ULTRA(BellmanFord):
    """An NBFNet whose relations' vectors come from a second one, on the graph of relations (Galkin
    et al., 2024). It has no parameters for entities or relations, so it runs on any graph.

    It is called as `NBFNet` is. With R named relations, the graph has each triple's inverse too,
    under relation `r + R`. The graph of relations counts masked edges, as in the authors' training.

    Args:
        weights: "ultra_3g" or "ultra_4g", the authors' weights, which are downloaded; or the path
            of such a file, or of a checkpoint of `gnnlayers fit`. By default, random weights.
        channels: Width of a node's state.
        num_layers: The longest path, in each of the two graphs.
        prune: As for `NBFNet`.

    >>> graph = Graph(torch.tensor([[0, 1], [1, 0]]), edge_type=torch.tensor([0, 1]))
    >>> ULTRA()(graph, source=torch.tensor([0]), relation=torch.tensor([0])).shape
    torch.Size([1, 2])
    """

    _pretrained = "weights"  # the argument that a checkpoint's own weights make needless

    def __init__(
        self,
        weights: str | os.PathLike | None = None,
        channels: int = 64,
        num_layers: int = 6,
        prune: bool | None = None,
    ) -> None:
        super().__init__()
        if num_layers < 1:
            raise ValueError(f"num_layers must be at least 1, got {num_layers}")
        self.prune = prune
        self.relation_model = nn.ModuleDict({"layers": _layers(channels, num_layers, False)})
        self.entity_model = nn.ModuleDict(
            {"layers": _layers(channels, num_layers, True), "mlp": score_head(channels)}
        )
        if weights is not None:
            state = _read_weights(_find_weights(os.fspath(weights)))
            try:
                self.load_state_dict(state)
            except RuntimeError as error:
                sizes = f"{num_layers} layers of {channels} channels"
                raise ValueError(f"weights {weights!r} are not ULTRA's with {sizes}") from error

    def _entity_model(self) -> Any:
        return self.entity_model

    def _num_relations(self, graph: Graph) -> int:
        if graph.num_relations is None or graph.num_relations % 2:
            raise ValueError(
                "graph must have an edge_type, and an inverse for each relation; "
                f"got num_relations={graph.num_relations}"
            )
        return graph.num_relations

    def _encode(self, graph: Graph, relation: Tensor) -> Encoded:
        among = self._messages(graph).part("graph of relations", lambda: relation_graph(graph))
        layers: Any = self.relation_model.layers
        ones = next(self.parameters()).new_ones(relation.shape[0], layers[0].input_dim)
        # The authors ask for a head by the plain relation, and only then take the inverse's vector.
        vectors = run_layers(layers, among, relation % (among.size[0] // 2), ones)
        batch = torch.arange(relation.shape[0], device=relation.device)
        return Encoded(vectors[batch, relation], vectors)


def _layers(channels: int, count: int, projecting: bool) -> nn.ModuleList:
    sizes = channels, channels, 4, channels
    options: Any = {"dependent": False, "project_relations": projecting, "flow": "target_to_source"}
    return nn.ModuleList(
        GeneralizedRelationalConv(*sizes, "distmult", "sum", True, **options) for _ in range(count)
    )


def relation_graph(graph: Graph) -> Graph:
    """A node for each relation, and an edge wherever two of them meet at an entity."""
    (head, tail), relation, count = graph.edge_index, graph.edge_type, graph.num_relations
    assert relation is not None
    assert count is not None
    # A role is being some relation's head, or its tail. Two roles meet if an entity has both.
    roles = 2 * count
    pairs = torch.cat([head * roles + relation, tail * roles + count + relation]).unique()
    has_role = torch.stack([pairs // roles, pairs % roles])
    size, ones = (graph.size[0], roles), torch.ones(len(pairs), device=graph.device)
    met, _ = ops.csrmm(Graph(has_role.flip(0), size[::-1]), ones, Graph(has_role, size), ones)
    first_is_tail, second_is_tail = met.edge_index // count
    kind = torch.tensor(_KINDS, device=graph.device)[first_is_tail, second_is_tail]
    return Graph(met.edge_index % count, count, kind, 4)


def _find_weights(name: str) -> Path:
    if name not in _CHECKSUMS:
        if not Path(name).is_file():
            raise FileNotFoundError(f"weights {name!r} is no file, nor one of {[*_CHECKSUMS]}")
        return Path(name)
    path, url = Path(torch.hub.get_dir(), "checkpoints", f"{name}.pth"), f"{_FOLDER}/{name}.pth"
    if not path.exists():
        path.parent.mkdir(parents=True, exist_ok=True)
        try:
            torch.hub.download_url_to_file(url, str(path), _CHECKSUMS[name], progress=False)
        except (OSError, RuntimeError) as error:  # the latter for a wrong checksum
            raise FileNotFoundError(
                f"could not download {url} ({error}). Give that file's path as weights"
            ) from error
    return path


def _read_weights(path: Path) -> dict[str, Tensor]:
    try:
        saved = torch.load(path, map_location="cpu", weights_only=True)
        state = saved.get("model") or saved.get("state_dict") or saved
        return {name.removeprefix("network."): value for name, value in state.items()}
    except Exception as error:  # unpickling another kind of file may raise anything
        raise ValueError(f"weights {str(path)!r} is damaged or no checkpoint") from error
