import math

import pytest
import torch
from lightning import Trainer
from torch_geometric.data import Data

from gnnlayers.train import KnowledgeGraphData, LinkPrediction, NodeClassification, NodeData

pytestmark = pytest.mark.filterwarnings("ignore:::lightning")


class PreferLowIds(torch.nn.Module):
    def forward(self, graph, source, relation, candidates=None):
        assert graph.device == source.device
        self.asked = candidates
        everyone = torch.arange(4.0, device=source.device).expand(len(source), 4)
        return -(everyone if candidates is None else candidates.float())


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


def test_link_loss_sets_an_answer_against_wrong_entities_only(write_kg):
    write_kg(train="a r b, a r c", test="a r d")
    (batch,) = KnowledgeGraphData("tiny").train_dataloader()
    task = LinkPrediction(PreferLowIds())

    def loss(answer, rivals):
        return answer + math.log(sum(math.exp(-entity) for entity in (answer, *rivals)))

    expected = (loss(1, [0, 3]) + loss(2, [0, 3]) + 2 * loss(0, [1, 2, 3])) / 4
    assert task.training_step(batch).item() == pytest.approx(expected)


@pytest.mark.parametrize("temperature", [None, 0.5])
def test_sampled_loss_weighs_the_answer_like_all_its_rivals(write_kg, temperature):
    write_kg(train="a r b, a r c, d s a, d s b, d s c, d s d", test="a r d")
    (batch,) = KnowledgeGraphData("tiny").train_dataloader()
    task = LinkPrediction(PreferLowIds(), num_negatives=5, adversarial_temperature=temperature)
    loss, expected = task.training_step(batch), 0

    for (answer, *rivals), known in zip(task.network.asked.tolist(), batch.known, strict=True):
        expected += math.log(1 + math.exp(answer))
        if not known.all():
            assert not known[rivals].any()
            weights = {e: math.exp(-e / temperature) if temperature else 1 for e in rivals}
            total = sum(weights[e] for e in rivals)
            expected += sum(weights[e] / total * math.log(1 + math.exp(-e)) for e in rivals)
    assert task.network.asked[:, 0].tolist() == batch.target.tolist()
    assert loss.item() == pytest.approx(expected / 2 / 12)


def test_hits_among_a_sample_counts_wrong_entities_only(write_kg, device):
    write_kg(train="a r b", valid="c s d", test="a r c")
    task = LinkPrediction(PreferLowIds(), hits_among=19)
    (metrics,) = trainer(device).test(task, KnowledgeGraphData("tiny"), verbose=False)
    # The head is first. One of the tail's two rivals beats it, so 9 or fewer of 19 half the time.
    assert metrics["test_hits@10_19"] == pytest.approx((1 + 0.5) / 2, rel=1e-5)


@pytest.mark.parametrize(
    "options", [{"num_negatives": 0}, {"hits_among": -1}, {"adversarial_temperature": 1}]
)
def test_bad_link_options(options):
    with pytest.raises(ValueError, match=next(iter(options))):
        LinkPrediction(PreferLowIds(), **options)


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
    expected = {"test_accuracy": 1 / 3, "test_loss": loss, "test_f1": 0.25, "test_roc_auc": 0.5}
    assert metrics == pytest.approx(expected)
