import math

import pytest
import torch
from lightning import Trainer
from torch_geometric.data import Data

from gnnlayers.train import KnowledgeGraphData, LinkPrediction, NodeClassification, NodeData

pytestmark = pytest.mark.filterwarnings("ignore:::lightning")


class PreferLowIds(torch.nn.Module):
    def forward(self, graph, source, relation):
        assert graph.device == source.device
        return -torch.arange(4.0, device=source.device).expand(len(source), 4)


class FeaturesAsLogits(torch.nn.Module):
    def forward(self, x, graph):
        assert graph.device == x.device
        return x


def trainer(device):
    return Trainer(accelerator=device, devices=1, logger=False, enable_progress_bar=False)


@pytest.mark.parametrize("batch_size", [1, 2, 3])
def test_link_metrics_weigh_every_query_alike(write_kg, device, batch_size):
    write_kg(train="a r b", valid="a r c", test="a r d, b s d, c s a")
    data = KnowledgeGraphData("tiny", batch_size=batch_size)
    (metrics,) = trainer(device).test(LinkPrediction(PreferLowIds()), data, verbose=False)

    ranks = [2, 4, 1, 1, 2, 3]  # The three tails, then the three heads.
    mrr = sum(1 / rank for rank in ranks) / 6
    assert metrics == pytest.approx(
        {"test_mrr": mrr, "test_hits@1": 2 / 6, "test_hits@3": 5 / 6, "test_hits@10": 1}
    )


def test_link_loss_sets_an_answer_against_wrong_entities_only(write_kg, monkeypatch):
    write_kg(train="a r b, a r c", test="a r d")
    (batch,) = KnowledgeGraphData("tiny").train_dataloader()
    task = LinkPrediction(PreferLowIds())
    monkeypatch.setattr(task, "log", lambda *args, **kwargs: None)

    def loss(answer, rivals):
        return answer + math.log(sum(math.exp(-entity) for entity in (answer, *rivals)))

    expected = (loss(1, [0, 3]) + loss(2, [0, 3]) + 2 * loss(0, [1, 2, 3])) / 4
    assert task.training_step(batch).item() == pytest.approx(expected)


def test_node_metrics_count_only_the_split(device):
    graph = Data(
        x=torch.tensor([[1.0, 0.0]]).repeat(4, 1),
        edge_index=torch.tensor([[0], [1]]),
        y=torch.tensor([0, 0, 1, 1]),
        train_mask=torch.arange(4) == 0,
        test_mask=torch.arange(4) > 0,
    )
    task, data = NodeClassification(FeaturesAsLogits()), NodeData(lambda root: [graph])
    (metrics,) = trainer(device).test(task, data, verbose=False)
    loss = math.log(1 + math.e) - 1 / 3
    assert metrics == pytest.approx({"test_accuracy": 1 / 3, "test_loss": loss})
