import gzip
from pathlib import Path

import pytest
import torch

from gnnlayers.nn import RGCNConv
from gnnlayers.train import KnowledgeGraphData, TripleTable

A, B, C, D = range(4)
R, S, R_INVERSE, S_INVERSE = range(4)


@pytest.fixture
def _tiny(write_kg):
    write_kg(train="b s c, a r b, a r b", valid="a r c", test="a r d")


def edges(graph):
    source, target = graph.edge_index.tolist()
    return sorted(zip(source, graph.edge_type.tolist(), target, strict=True))


def known_answers(batch):
    queries = zip(batch.source.tolist(), batch.relation.tolist(), strict=True)
    return dict(zip(queries, (row.nonzero()[:, 0].tolist() for row in batch.known), strict=True))


@pytest.mark.usefixtures("_tiny")
def test_the_graph_has_each_training_triple_once_each_way():
    data = KnowledgeGraphData("tiny")
    assert (data.entities, data.relations) == (["a", "b", "c", "d"], ["r", "s"])
    assert edges(data.graph) == [(A, R, B), (B, S, C), (B, R_INVERSE, A), (C, S_INVERSE, B)]


@pytest.mark.usefixtures("_tiny")
def test_evaluation_asks_both_ways_and_filters_with_all_splits():
    data = KnowledgeGraphData("tiny")
    (batch,) = data.test_dataloader()
    assert batch.graph is data.graph
    assert batch.target.tolist() == [D, A]
    assert known_answers(batch) == {(A, R): [B, C, D], (D, R_INVERSE): [A]}


@pytest.mark.usefixtures("_tiny")
def test_training_knows_no_held_out_triple():
    (batch,) = KnowledgeGraphData("tiny").train_dataloader()
    assert known_answers(batch)[A, R] == [B]


@pytest.mark.usefixtures("_tiny")
@pytest.mark.parametrize("hide_batch", [False, True])
def test_hide_batch_drops_exactly_the_batchs_own_edges(hide_batch):
    data = KnowledgeGraphData("tiny", batch_size=1, hide_batch=hide_batch)
    conv, x = RGCNConv(3, 3, data.num_relations), torch.randn(data.num_entities, 3)
    for batch in data.train_dataloader():
        own = torch.stack([batch.source, batch.relation, batch.target], dim=1).tolist()
        left = torch.tensor([e for e in edges(data.graph) if not (hide_batch and list(e) in own)])
        torch.testing.assert_close(conv(x, batch.graph), conv(x, left[:, ::2].T, left[:, 1]))


def test_hide_parallel_drops_every_edge_between_the_two_entities(write_kg):
    write_kg(train="a r b, b s a, a s b, b r c, c r c", test="a r c")
    data = KnowledgeGraphData("tiny", batch_size=1, hide_parallel=True)
    for batch in data.train_dataloader():
        ends = {batch.source[0].item(), batch.target[0].item()}
        assert batch.graph.mask.tolist() == [
            set(e) != ends for e in data.graph.edge_index.T.tolist()
        ]


@pytest.mark.parametrize("batch_size", [1, 64])
def test_one_direction_asks_for_as_many_heads_as_tails(batch_size):
    data = KnowledgeGraphData("UMLS", batch_size=batch_size, both_directions=False)
    asked, heads = set(), 0
    for batch in data.train_dataloader():
        assert batch.known.gather(1, batch.target[:, None]).all()
        for source, relation, target in torch.stack(batch[1:4], 1).tolist():
            heads += relation >= 46
            asked.add(
                (source, relation, target) if relation < 46 else (target, relation - 46, source)
            )
    assert len(asked) == 5216
    assert heads == pytest.approx(5216 / 2, abs=150 if batch_size == 1 else 0)


def test_an_inductive_test_has_its_own_entities_and_the_same_relations(write_kg):
    write_kg(train="a r b, b s c", valid="a s c")
    write_kg("other", train="x s y", valid="x s w", test="x s z")
    write_kg("alien", train="x t y", test="x s z")
    data = KnowledgeGraphData("tiny", test_name="other")
    ((validation,),), (batch,) = data.val_dataloader(), data.test_dataloader()
    w, x, y, z = range(4)
    assert validation.graph is data.graph
    assert edges(batch.graph) == [(x, S, y), (y, S_INVERSE, x)]
    assert known_answers(batch) == {(x, S): [w, y, z], (z, S_INVERSE): [x]}
    with pytest.raises(ValueError, match=r"test_name 'alien' has relations .*\['t'\]"):
        KnowledgeGraphData("tiny", test_name="alien")


def test_files_may_be_gzipped(write_kg):
    write_kg(test="b r a")
    with pytest.raises(FileNotFoundError, match=r"train\.txt is missing"):
        KnowledgeGraphData("tiny")
    Path("data/tiny/train.txt.gz").write_bytes(gzip.compress(b"a\tr\tb\r\n"))
    assert edges(KnowledgeGraphData("tiny").graph) == [(0, 0, 1), (1, 1, 0)]


def test_umls_is_bundled():
    data = KnowledgeGraphData("UMLS", batch_size=1000)
    assert (data.num_entities, data.num_relations, data.graph.num_edges) == (135, 92, 2 * 5216)
    loaders = *data.val_dataloader(), data.test_dataloader()
    assert [len(batch.target) for (batch,) in loaders] == [2 * 652, 2 * 661]


def test_validation_is_optional(write_kg):
    write_kg(train="a r b", test="b r a")
    assert not KnowledgeGraphData("tiny").has_validation


def test_bad_input(write_kg):
    write_kg(train="a r b", test="")
    with pytest.raises(ValueError, match=r"test\.txt has no triples"):
        KnowledgeGraphData("tiny")
    with pytest.raises(FileNotFoundError, match=r"name 'other' .*UMLS"):
        KnowledgeGraphData("other")
    with pytest.raises(ValueError, match="batch_size"):
        KnowledgeGraphData("UMLS", batch_size=0)


@pytest.mark.parametrize("name", ["mine", "data/mine", "mine/My Graph.CSV"])
def test_a_lone_table_gets_a_seeded_split_whatever_its_order(name):
    def splits(lines, seed=0):
        Path("data/mine/My Graph.CSV").write_text("\n".join(lines))
        return KnowledgeGraphData(name, split_seed=seed)._own.triples

    Path("data/mine").mkdir(parents=True)
    Path("data/mine/README.txt").write_text("my triples")
    lines = [f"e{i},r,e{i + 1}" for i in range(50)]
    first = splits(lines + lines[:9])
    assert [len(triples) for triples in first.values()] == [40, 5, 5]
    assert len(torch.cat([*first.values()]).unique(dim=0)) == 50
    torch.testing.assert_close(splits(lines[::-1]), first)
    assert not torch.equal(splits(lines, seed=1)["test"], first["test"])
    with pytest.raises(ValueError, match="2 triples, and a split needs at least 3"):
        splits(lines[:2])


def test_the_tables_of_a_folder_must_be_clear(write_kg):
    write_kg(train="a r b", dev="b r a")
    with pytest.raises(FileNotFoundError, match=r"test\.txt is missing"):
        KnowledgeGraphData("tiny")
    Path("data/tiny/Train.csv").touch()
    with pytest.raises(ValueError, match=r"could be meant: Train\.csv, train\.txt"):
        KnowledgeGraphData("tiny")


@pytest.mark.parametrize("seed", range(5))
def test_a_drawn_split_gives_nothing_away_and_leaves_nothing_unknown(write_table, seed):
    torch.manual_seed(seed)
    head, tail = torch.randint(60, (2, 150))
    relation = torch.randint(3, (150,))
    columns = {"head": (head, tail), "relation": (relation, relation % 2 + 2), "tail": (tail, head)}
    name = write_table("kg.csv", {key: torch.cat(own).tolist() for key, own in columns.items()})
    data = KnowledgeGraphData(name, split_seed=seed)
    train, *held_out = data._own.triples.values()
    assert len(train[:, ::2].unique()) == data.num_entities
    assert len(train[:, 1].unique()) == len(data.relations)
    trained = {(h, t) for h, _, t in train.tolist()}
    for triples in held_out:
        assert len(triples) > 20
        assert not trained & {(t, h) for h, _, t in triples.tolist()}


def test_heads_tails_and_then_relations():
    rows = [(f"e{i}", f"e{(7 * i + 1) % 90}", f"r{i % 2}") for i in range(90)]
    Path("kg.txt").write_text("\n".join(map(" ".join, rows)))
    with pytest.raises(ValueError, match=r"data\.triples\.header"):
        KnowledgeGraphData("kg.txt")
    options = TripleTable(header=["head", "tail", "relation"])
    assert KnowledgeGraphData("kg.txt", triples=options).relations == ["r0", "r1"]


def test_a_first_row_with_names_from_training_is_no_header(tmp_path, caplog):
    common = [f"e{i}\tnear\te{i + 1}\n" for i in range(80)]
    (tmp_path / "train.txt").write_text("".join([*common[:40], "x\trare\ty\n"]))
    (tmp_path / "test.txt").write_text("".join(["y\trare\tx\n", *common[40:]]))
    KnowledgeGraphData(str(tmp_path))
    assert "if it is a header" not in caplog.text
    (tmp_path / "test.txt").write_text("".join(["u\tv\tw\n", *common[40:]]))
    KnowledgeGraphData(str(tmp_path))
    assert "if it is a header" in caplog.text
