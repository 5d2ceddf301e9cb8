import pytest
import torch

from gnnlayers._compiler import Route, noting
from gnnlayers.ops import propagate

from tracing import NODES, WIDTH, edges_with_a_hub, leaf


def formula(messages, target, nodes, reduce):
    rows = [messages[target == node] for node in range(nodes)]
    name = {"min": "amin", "max": "amax"}.get(reduce, reduce)
    return torch.stack([getattr(row, name)(0) if len(row) else row.sum(0) for row in rows])


@pytest.mark.parametrize("reduce", ["sum", "mean", "min", "max", None])
def test_it_follows_its_formula(device, reduce):
    edge_index = source, target = edges_with_a_hub(device)
    given = a, b, w = [leaf(rows, WIDTH, device=device) for rows in (NODES, NODES + 5, len(source))]
    with noting(route := Route()):
        found = propagate(
            lambda x_i, x_j, w: (x_i * w - x_j).sin(), edge_index, reduce, x=(a, b), w=w
        )
    expected = (b[target] * w - a[source]).sin()
    expected = expected if reduce is None else formula(expected, target, NODES + 5, reduce)
    assert "generate" in route.rungs
    torch.testing.assert_close(found, expected)
    upstream = torch.randn_like(found)
    torch.testing.assert_close(
        *[torch.autograd.grad(out, given, upstream) for out in (found, expected)]
    )


@pytest.mark.parametrize("edges", [0, 1])
def test_graphs_with_hardly_an_edge(device, edges):
    edge_index, x = (
        torch.zeros(2, edges, dtype=torch.long, device=device),
        torch.ones(2, 9, device=device),
    )
    first, second = propagate(lambda x_j, size_i: (x_j, x_j * size_i), edge_index, size=3, x=x)
    assert (first[:, 0].tolist(), second[:, 0].tolist()) == ([edges, 0, 0], [3 * edges, 0, 0])


@pytest.mark.parametrize(
    ("message", "options", "error"),
    [
        (lambda y_j: y_j, {}, "message takes y_j"),
        (lambda x: x, {}, "size must be given"),
        (lambda x_i: x_i, {"size": 3}, "x must have a row for each node"),
        (lambda x_j: x_j.T, {}, "a row for each of the 700 edges"),
        (lambda x_j: x_j, {"reduce": "median"}, "reduce must be"),
        (None, {}, "message must be a function"),
    ],
)
def test_bad_arguments_are_named(message, options, error):
    with pytest.raises((TypeError, ValueError), match=error):
        propagate(message, edges_with_a_hub("cpu"), x=torch.ones(NODES, 2), **options)
