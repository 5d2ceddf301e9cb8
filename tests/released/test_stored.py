"""A release's pickles and exported programs load, and give the numbers that they gave."""

import gzip
import io
import pickle
from functools import partial

import pytest
import torch
from torch.utils._pytree import tree_leaves

import gnnlayers.nn
from gnnlayers.ops import gspmm

from released import each_entry

assert_close = partial(torch.testing.assert_close, rtol=1e-4, atol=1e-5)


@each_entry("graph.pt")
def test_a_pickled_graph(release, name, entry):
    graph = pickle.loads((release / "graph.pkl").read_bytes())[name]
    for member in ("size", "num_relations", "edge_index", "edge_type", "mask"):
        torch.testing.assert_close(getattr(graph, member), entry[member])
    assert_close(gspmm(graph.prepare(), "copy_lhs", "sum", entry["x"], None), entry["sums"])


@each_entry("layers.pt")
def test_a_pickled_layer(release, name, entry):
    layer = pickle.loads(gzip.decompress((release / "layers.pkl.gz").read_bytes()))[name]
    assert type(layer) is getattr(gnnlayers.nn, name)
    out = layer(*entry["inputs"])
    assert_close(out, entry["output"])
    sum(map(torch.sum, tree_leaves(out))).backward()
    for key, expected in entry["gradients"].items():
        assert_close(layer.get_parameter(key).grad, expected)


@pytest.mark.skipif(torch.__version__ < "2.11", reason="torch cannot read a later torch's archive")
@each_entry("programs.pt")
def test_an_exported_program(release, name, entry):
    saved = io.BytesIO(gzip.decompress((release / f"{name}.gz").read_bytes()))
    program = torch.export.load(saved).module()
    assert entry
    for call in entry:
        assert_close(program(*call["inputs"]), call["output"])


@each_entry("ops.pt")
def test_an_op_that_a_program_may_hold(release, name, entry):
    for call in entry:
        assert_close(getattr(torch.ops.gnnlayers, name)(*call["arguments"]), call["outputs"])
