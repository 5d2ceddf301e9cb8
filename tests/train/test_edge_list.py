from pathlib import Path

import pytest

from gnnlayers.train import EdgeListData

NODES = "node,label,split,f\n007,x,train,1.5\nNA,y,Test,-2\nc,,,0\nd,x,valid,1e3"
EDGES = "007,NA\nNA,007\nc,NA\nc,NA"


def load(nodes=NODES, edges=EDGES, **options):
    Path("mine").mkdir(exist_ok=True)
    Path("mine/nodes.csv").write_text(nodes)
    Path("mine/edges.csv").write_text(edges)
    return EdgeListData("mine", **options)


def edges_of(data):
    return sorted(zip(*data.graph.edge_index.tolist(), data.graph.edge_type.tolist(), strict=True))


@pytest.mark.parametrize(
    ("nodes", "edges"),
    [
        (NODES, EDGES),
        (NODES.replace(",", ";").replace(".", ","), "Target;Source\nNA;007\nNA;c"),
        (
            "Nodes\n,F,Class,ID,Split\n0,1.5,x,007,train\n1,-2,y,NA,test\n2,0,,c\n3,1000,x,d,val",
            "# Directed graph\n# FromNodeId\tToNodeId\n007\tNA\nc\tNA",
        ),
    ],
)
def test_names_features_splits_and_edges(nodes, edges):
    data = load(nodes, edges, scale=False)
    assert data._names == {"nodes": {"node": ["007", "NA", "c", "d"]}, "relations": []}
    assert data._target.classes == ["x", "y"]
    assert edges_of(data) == [(0, 1, 0), (1, 0, 0), (1, 2, 0), (2, 1, 0)]
    loaders = data.train_dataloader(), *data.val_dataloader(), data.test_dataloader()
    assert [(b.nodes.item(), b.labels.item()) for (b,) in loaders] == [(0, 0), (3, 0), (1, 1)]
    assert next(iter(loaders[0])).x.tolist() == [[1.5], [-2], [0], [1000]]


def test_relations_and_directions():
    edges = "source,target,relation\nc,d,z\nd,NA,a\n007,c,m"
    assert edges_of(load(edges=edges, undirected=False)) == [(0, 2, 1), (2, 3, 2), (3, 1, 0)]
    assert (3, 2, 5) in edges_of(load(edges=edges))


def test_labeled_nodes_are_split_by_a_seed():
    nodes = "\n".join(["node,label", *[f"{i},{i % 3 or ''}" for i in range(30)]])
    first, again, other = (load(nodes, "1,2", split_seed=seed)._splits for seed in (0, 0, 1))
    ids = [ids.tolist() for ids, _ in first.values()]
    assert [len(part) for part in ids] == [16, 2, 2]
    assert sorted(i for part in ids for i in part) == [i for i in range(30) if i % 3]
    assert ids[0] == again["train"][0].tolist() != other["train"][0].tolist()


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (
            {"nodes": "a,x,1"},
            "nodes.csv, line 1: no column .* is known as the id; set --data.nodes.id",
        ),
        ({"nodes": NODES + "\nc,,,1"}, "line 6: the node 'c' is repeated"),
        *[
            ({"nodes": NODES + f"\ne,,,{f}"}, "line 6: f must be a number")
            for f in ("inf", "1O", "a")
        ],
        ({"nodes": NODES + "\ne,x,later,1"}, "line 6: split must be train, val or test"),
        ({"nodes": NODES + '\ne,,,"2,5"'}, "line [26]: f must be a number with"),
        ({"edges": "007,NA\nc,e"}, "edges.csv, line 2: the table of nodes lacks 'e'"),
        ({"edges": ""}, "edges.csv has no edges"),
        ({"keep_on_host": True}, "keep_on_host needs num_neighbors"),
        ({"num_neighbors": [-2]}, "num_neighbors must list counts"),
    ],
)
def test_bad_input(change, message):
    with pytest.raises(ValueError, match=message):
        load(**change)
