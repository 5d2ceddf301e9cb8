"""Trains NBFNet on UMLS, answers one held-out query, and prints the paths behind each answer.

A path's weight is the sum, over its edges, of the answer's gradient by that edge's weight in the
layer that crosses it. Needs the `train` extra.
"""

import argparse
from functools import partial

import torch
from lightning import Trainer, seed_everything
from torch import Tensor

from gnnlayers import Graph
from gnnlayers.models import NBFNet
from gnnlayers.train import KnowledgeGraphData, LinkPrediction

LAYERS, ANSWERS, PATHS = 2, 3, 3


def best_paths(
    graph: Graph, gradients: Tensor, source: int, answer: int
) -> list[tuple[float, list[int]]]:
    """The heaviest paths, as edge numbers, that visit no entity twice.

    The boundary puts the query at its source anew in every layer, so a path may start in any.
    """
    sources, targets = graph.edge_index.tolist()
    start: tuple[float, list[int]] = 0.0, []
    beams = {source: [start]}
    for weights in gradients.tolist():
        longer = {source: [start]}
        for edge, (tail, head) in enumerate(zip(sources, targets, strict=True)):
            for weight, path in beams.get(tail, []):
                if head not in (source, *(targets[step] for step in path)):
                    longer.setdefault(head, []).append((weight + weights[edge], [*path, edge]))
        beams = {node: sorted(paths, reverse=True)[:PATHS] for node, paths in longer.items()}
    return beams.get(answer, [])


def explain(model: NBFNet, data: KnowledgeGraphData) -> None:
    batch = next(iter(data.test_dataloader()))
    graph, source, relation = batch.graph, batch.source[:1], batch.relation[:1]
    entities, relations = data.entities, data.relations + [f"{r}^-1" for r in data.relations]
    assert graph.edge_type is not None
    (sources, targets), types = graph.edge_index, graph.edge_type

    weights = torch.ones(LAYERS, graph.num_edges, device=graph.device, requires_grad=True)
    (scores,) = model.to(graph.device)(graph, source, relation, edge_weight=weights)
    trained_on = targets[(sources == source) & (types == relation)]
    print(f"({entities[source]}, {relations[relation]}, ?), without the answers trained on")
    for answer in scores.index_fill(0, trained_on, -torch.inf).topk(ANSWERS).indices.tolist():
        verdict = "a held-out answer" if batch.known[0, answer] else "not in UMLS"
        print(f"{scores[answer].sigmoid():.2f} {entities[answer]} ({verdict})")
        (gradients,) = torch.autograd.grad(scores[answer], weights, retain_graph=True)
        for weight, path in best_paths(graph, gradients, int(source), answer):
            steps = "".join(f" -[{relations[types[e]]}]-> {entities[targets[e]]}" for e in path)
            print(f"    {weight:+.2f} {entities[source]}{steps}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--epochs", type=int, default=3)
    seed_everything(0, verbose=False)
    data = KnowledgeGraphData("UMLS", batch_size=64, both_directions=False)
    model = NBFNet(data.num_relations, channels=16, num_layers=LAYERS)
    task = LinkPrediction(model, partial(torch.optim.Adam, lr=0.01), 32, 0.5)
    epochs = parser.parse_args().epochs
    Trainer(max_epochs=epochs, devices=1, logger=False, enable_checkpointing=False).fit(task, data)
    explain(model, data)


if __name__ == "__main__":
    main()
