"""join_edges: many relations as one typed graph, and runs of rows as edges."""

import pytest
import torch
from hypothesis import example, given
from hypothesis import strategies as st

from gnnlayers.graph import Block, joined_csr, segments_of

from support import native_calls, poison

NODES = st.integers(1, 50)
# Each one's edges, and then the counts and the starts of its two node types.
RELATIONS = st.lists(
    st.tuples(st.sampled_from([0, 1, 7, 300]), st.tuples(NODES, NODES), st.tuples(NODES, NODES)),
    min_size=1,
    max_size=6,
)


def schema(relations, device):
    edges = [
        torch.stack([torch.randint(nodes, (count,)) for nodes in counts]).to(device)
        for count, counts, _ in relations
    ]
    blocks = [
        Block(f"r{k}", 9 - k, starts, counts) for k, (_, counts, starts) in enumerate(relations)
    ]
    return edges, blocks


def joined(edges, blocks):
    poison(edges[0].device)
    with native_calls() as calls:
        indices = joined_csr(edges, blocks, (100, 100), 10, edges[0].device).indices
    assert [name for name in calls if name != "checksum"] == ["join_edges"]
    return torch.stack([indices[name] for name in ("source", "target", "relation")]).cpu()


@given(RELATIONS)
@example([(100_000, (3, 5), (0, 3)), (0, (1, 1), (0, 0)), (200_001, (5, 3), (3, 0))])
def test_each_edge_moves_by_its_node_types_starts(device, relations):
    edges, blocks = schema(relations, device)
    expected = [
        torch.vstack([own, torch.zeros_like(own[0])]).cpu()
        + torch.tensor([*block.starts, block.relation])[:, None]
        for own, block in zip(edges, blocks, strict=True)
    ]
    forms = [lambda t: t, lambda t: t.int(), lambda t: t.T.contiguous().T]
    edges = [forms[k % 3](own) for k, own in enumerate(edges)]
    assert torch.equal(joined(edges, blocks).long(), torch.cat(expected, 1))


@pytest.mark.parametrize(("row", "value"), [(0, 3), (1, 5), (0, -1), (1, 1 << 32), (0, -(1 << 63))])
def test_an_id_beyond_its_own_node_type_is_named(device, row, value):
    edges, blocks = schema([(700, (50, 50), (0, 0)), (700, (3, 5), (50, 53))], device)
    edges[1][row, -1] = value
    with pytest.raises(IndexError, match=rf"r1\[{row}\] must lie in .* got {value}$"):
        joined(edges, blocks)


@given(st.lists(st.tuples(st.integers(0, 40), st.integers(0, 40)), min_size=1, max_size=6))
def test_segments_list_each_runs_rows(device, runs):
    counts, starts = zip(*runs, strict=True)
    poison(device)
    ptr, csr = segments_of(counts, starts, 80, torch.device(device))
    pairs = [(k, start + row) for k, (count, start) in enumerate(runs) for row in range(count)]
    found = zip(csr.indices["source"].tolist(), csr.indices["target"].tolist(), strict=True)
    assert ([*found], ptr.diff().tolist(), int(ptr[0])) == (pairs, [*counts], 0)
