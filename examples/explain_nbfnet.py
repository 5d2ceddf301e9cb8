"""Trains NBFNet on UMLS, answers one held-out query, and prints the paths behind each answer.

Needs the `train` extra.
"""

import argparse
from functools import partial

import torch
from lightning import Trainer, seed_everything

from gnnlayers.models import NBFNet
from gnnlayers.train import KnowledgeGraphData, LinkPrediction

LAYERS, ANSWERS, PATHS = 2, 3, 3


def explain(model: NBFNet, data: KnowledgeGraphData) -> None:
    batch = next(iter(data.test_dataloader()))
    graph, source, relation = batch.graph, batch.source[:1], batch.relation[:1]
    entities, relations = data.entities, data.relations + [f"{r}^-1" for r in data.relations]
    assert graph.edge_type is not None
    (sources, targets), types = graph.edge_index, graph.edge_type

    (scores,) = model.to(graph.device)(graph, source, relation).detach()
    trained_on = targets[(sources == source) & (types == relation)]
    print(f"({entities[source]}, {relations[relation]}, ?), without the answers trained on")
    best = scores.index_fill(0, trained_on, -torch.inf).topk(ANSWERS).indices.tolist()
    reasons = model.explain(graph, int(source), int(relation), best, PATHS)
    for answer, paths in zip(best, reasons, strict=True):
        verdict = "a held-out answer" if batch.known[0, answer] else "not in UMLS"
        print(f"{scores[answer].sigmoid():.2f} {entities[answer]} ({verdict})")
        for path in paths:
            steps = zip(path.relations, path.entities[1:], strict=True)
            words = "".join(f" -[{relations[r]}]-> {entities[e]}" for r, e in steps)
            print(f"    {path.weight:+.2f} {entities[source]}{words}")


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
