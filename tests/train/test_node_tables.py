"""What a table of nodes becomes: features, labels and a split; and what is said about it."""

import math
import random
import statistics

import pandas as pd
import pytest
import torch

from gnnlayers.train import EdgeListData, EdgeTable, NodeTable

SPLIT = ["train"] * 4 + ["val", "test"]


@pytest.fixture
def load(write_table):
    """Six nodes in a ring, unless the columns say otherwise. The first four train."""

    def load(columns, links=None, delimiter=",", **options):
        count = len(next(iter(columns.values())))
        names = [f"n{i}" for i in range(count)]
        usual = {"node": names, "label": ["a", "b"] * (count // 2)}
        usual |= {"split": SPLIT} if count == len(SPLIT) else {}
        write_table("mine/nodes.csv", usual | columns, delimiter)
        write_table("mine/edges.csv", links or {"source": names, "target": names[1:] + names[:1]})
        return EdgeListData("mine", **options)

    return load


def features(data):
    return next(iter(data.train_dataloader())).x


def standardized(values, train=4):
    known = [value for value in values[:train] if value is not None]
    mean, deviation = statistics.fmean(known), statistics.pstdev(known)
    return [0 if value is None else (value - mean) / deviation for value in values]


def assert_columns(data, *expected):
    torch.testing.assert_close(features(data), torch.tensor(expected, dtype=torch.float).T)


def test_numbers_are_scaled_by_the_training_rows_alone(load):
    values = [1, 2, 4, 9, 50, -70]
    assert_columns(load({"f": values}), standardized(values))


@pytest.mark.parametrize("gap", ["", "NA", "n/a", "#N/A", "null", "?", "-", "NaN"])
def test_a_gap_is_the_mean_and_is_marked(load, gap):
    expected = standardized([1, None, 4, 9, None, 3])
    assert_columns(load({"f": [1, gap, 4, 9, gap, 3]}), expected, [0, 1, 0, 0, 1, 0])


@pytest.mark.parametrize(
    ("cells", "values"),
    [
        (["$1,200.50", "$3", "($7)", "$0.5", "$2", "$4"], [1200.5, 3, -7, 0.5, 2, 4]),
        (["1.200,5", "3", "-7", "0,5", "2", "4"], [1200.5, 3, -7, 0.5, 2, 4]),
        (["1 200,50", "3", "-7", "0,5", "2", "4"], [1200.5, 3, -7, 0.5, 2, 4]),
        (["Yes", "no", "YES", "No", "yes", "no"], [1, 0, 1, 0, 1, 0]),
        (["TRUE", "FALSE", "FALSE", "TRUE", "TRUE", "TRUE"], [1, 0, 0, 1, 1, 1]),
    ],
)
@pytest.mark.parametrize("delimiter", [",", ";", "\t"])
def test_cells_as_spreadsheets_write_them(load, cells, values, delimiter):
    assert_columns(load({"f": cells}, delimiter=delimiter, scale=False), values)


@pytest.mark.parametrize("form", ["%Y-%m-%d", "%d/%m/%Y", "%m/%d/%Y", "%d.%m.%Y", "%Y-%m-%d %H:%M"])
def test_a_date_is_its_time(load, form):
    days = [0, 19, 40, 400, 90, 800]
    dates = (pd.Timestamp("2023-01-01") + pd.to_timedelta(days, "D")).strftime(form)
    assert_columns(load({"f": list(dates)}), standardized(days))


def test_categories_and_words_are_those_of_the_training_rows(load):
    city = ["Oslo", "Lima", "oslo ", "Lima", "Oslo", "Pune"]
    assert_columns(load({"city": city}), [0, 1, 0, 1, 0, 0], [1, 0, 1, 0, 1, 0])
    notes = ["pays so late", "Late, and rude", "rude to us", "a b c", "new new late", "x y new"]
    assert_columns(load({"notes": notes}), [1, 1, 0, 0, 1, 0], [0, 1, 1, 0, 0, 0])


def test_keys_choose_the_features_and_their_kinds(load):
    columns = {"zip": [10, 20, 10, 20, 20, 10], "f": range(6), "mail": [*"uvwxyz"]}
    options = NodeTable(kinds={"zip": "category"}, ignore=["f"])
    assert_columns(load(columns, nodes=options), [1, 0, 1, 0, 0, 1], [0, 1, 0, 1, 1, 0])
    assert_columns(load(columns, nodes=NodeTable(features=["f"]), scale=False), [*range(6)])


@pytest.mark.parametrize(
    ("cells", "key", "options", "values"),
    [
        (["1,200", "2,500"] * 3, "decimal", {"decimal": ","}, [1.2, 2.5] * 3),
        (["1,200", "2,500"] * 3, "decimal", {"decimal": "."}, [1200, 2500] * 3),
        (["01/02/2024", "02/01/2024"] * 3, "day_first", {"day_first": True}, [1, -1] * 3),
        (["01/02/2024", "02/01/2024"] * 3, "day_first", {"day_first": False}, [-1, 1] * 3),
    ],
)
def test_what_reads_both_ways_shows_its_key(load, cells, key, options, values):
    with pytest.raises(ValueError, match=f"data.nodes.{key}"):
        load({"f": cells}, delimiter="\t")
    assert_columns(load({"f": cells}, None, "\t", nodes=NodeTable(**options), scale=False), values)


def test_a_slip_among_numbers_is_located(load):
    with pytest.raises(ValueError, match=r"line 4.*4o"):
        load({"f": [1, 2, "4o", 9, 5, 7]})


def test_na_is_a_class_only_if_the_user_says_so(load):
    columns = {"label": ["EU", "NA", "AS", "EU", "NA", "AS"]}
    assert load(columns)._target.classes == ["AS", "EU", "NA"]  # since its rows have a split
    columns = {"label": ["EU", "NA", "AS"] * 10}
    with pytest.raises(ValueError, match=r"data\.nodes\.missing"):
        load(columns)
    assert load(columns, nodes=NodeTable(missing=[]))._target.classes == ["AS", "EU", "NA"]
    assert load({"label": ["yes", "NA", "no", "yes", "no", "no"]}).num_classes == 2


def test_repeated_edges_sum_their_weights_and_average_their_features(load):
    edges = {"source": ["n0", "n0", "n2"], "target": ["n1"] * 3, "weight": [1, 2, 6]}
    edges |= {"length": [2, 4, 8]}
    options = {"edges": EdgeTable(features=["length"]), "undirected": False, "scale": False}
    (read,) = load({"f": range(6)}, edges, **options)._whole.edges.values()
    assert read.index.tolist() == [[0, 2], [1, 1]]
    assert read.edge_attr.tolist() == [[3], [8]]
    assert read.edge_weight[1] / read.edge_weight[0] == pytest.approx(2)


def test_edges_to_unknown_nodes_are_dropped_on_request(load):
    edges = {"source": ["n0", "n9"], "target": ["n1", "n1"]}
    with pytest.raises(ValueError, match=r"line 3.*n9"):
        load({"f": range(6)}, edges)
    data = load({"f": range(6)}, edges, edges=EdgeTable(drop_unknown=True))
    assert data.graph.num_edges == 2
    assert "dropped 1" in data.describe()


def named_splits(data):
    names = data._names["nodes"]["node"]
    return {split: {names[i] for i in ids} for split, (ids, _) in data._splits.items()}


@pytest.mark.parametrize("seed", range(3))
def test_a_drawn_split_keeps_the_classes_shares_in_any_order_of_rows(load, seed):
    rows = [(f"n{i}", "rare" if i < 20 else "usual") for i in range(200)]
    splits = []
    for order in rows, random.Random(seed).sample(rows, len(rows)):
        names, labels = zip(*order, strict=True)
        splits.append(named_splits(load({"node": names, "label": labels}, split_seed=seed)))
    assert splits[0] == splits[1]
    assert {k: len(v) for k, v in splits[0].items()} == {"train": 160, "val": 20, "test": 20}
    assert [sum(int(name[1:]) < 20 for name in part) for part in splits[0].values()] == [16, 2, 2]


def test_it_says_what_it_understood(load):
    columns = {"age": [30, "", 41, 52, 8, 9], "mail": [*"uvwxyz"], "member": ["yes", "no"] * 3}
    said = load(columns).describe()
    for part in "6 nodes", "2 classes", "number feature, with gaps", "flag feature", "not used":
        assert part in said


NOISE = [math.sin(7 * i) for i in range(60)]


@pytest.mark.parametrize(
    ("columns", "warning"),
    [
        ({"f": NOISE, "outcome": ["kept", "lost"] * 30}, "outcome"),
        ({"f": NOISE, "label": ["a", "b"] * 29 + ["A", "b"]}, "'A'"),
        ({"f": NOISE, "label": ["a", "b"] * 29 + ["c", "b"]}, "'c'"),
        ({"f": NOISE, "row": range(1, 61)}, "row"),
    ],
    ids=["giveaway", "spelling", "rare class", "row counter"],
)
def test_it_warns_of_what_looks_wrong(load, caplog, columns, warning):
    load({"f": NOISE})
    assert not caplog.text
    load(columns)
    assert warning in caplog.text


@pytest.mark.parametrize("last", ["Total:", "```", "-----"])
def test_it_warns_of_a_last_row_that_is_no_node(load, caplog, last):
    load({"node": [*"abcde", last], "f": range(6)}, {"source": ["a"], "target": ["b"]})
    assert f"line 7: {last!r} is read as a node" in caplog.text


def test_a_number_that_is_the_same_in_all_training_rows_is_not_blown_up(load):
    columns = {"label": [0.1, 0.1, 0.1, 0.2, 0.3, 0.4], "split": ["train"] * 3 + ["test"] * 3}
    data = load(columns, objective="numbers")
    (batch,) = data.test_dataloader()
    assert batch.labels.flatten().tolist() == pytest.approx([0.1, 0.2, 0.3])


@pytest.mark.parametrize("labels", ["[u]", "[u,v,w]"])
def test_a_checkpoint_is_scored_on_as_many_labels_as_it_predicts(load, command, labels):
    load({"f": range(6), "u": [3, 1, 4, 1, 5, 9], "v": [2, 7, 1, 8, 2, 8], "w": range(6)})
    options = "--data.name=mine", "--data.nodes.features=[f]", "--data.nodes.label=[u,v]"
    command.fit("sage_edge_list", "--model=gnnlayers.train.NodeRegression", *options)
    said = command.error("test", "--ckpt_path", command.last, f"--data.nodes.label={labels}")
    assert "ckpt_path predicts the columns 'u', 'v'" in said
