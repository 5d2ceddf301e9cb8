"""Runs a layer beside PyG's of the same name."""

import torch
import torch_geometric.nn
from torch.utils._pytree import tree_leaves

import gnnlayers.nn

from support import assert_near, leaf, tracked


def double(*shape, device):
    return leaf(*shape, device=device, dtype=torch.float64)


def both(name, device, *args, **options):
    """In float64, from one seed, and with biases that are not zero."""
    layers = []
    for module in (gnnlayers.nn, torch_geometric.nn):
        torch.manual_seed(1)
        layers.append(getattr(module, name)(*args, **options))
        for key, value in layers[-1].named_parameters():
            if key == "bias" or key.startswith(("p_rel", "skip")):
                torch.nn.init.normal_(value)
    return [layer.to(device, torch.float64) for layer in layers]


def results(conv, *args, **keywords):
    """All outputs, and then the gradients of the inputs and the parameters."""
    inputs = [t for t in tree_leaves([args, keywords]) if getattr(t, "requires_grad", False)]
    outs = tree_leaves(conv(*args, **keywords))
    loss = sum(
        (out.flatten() * torch.arange(out.numel(), device=out.device).sin().to(out.dtype)).sum()
        for out in outs
        if out.is_floating_point()
    )
    return [*outs, *torch.autograd.grad(loss, [*inputs, *conv.parameters()], allow_unused=True)]


def assert_same(actual, expected):
    """A gradient may be 0 but for rounding, as that of a key's bias is."""
    for ours, theirs in zip(actual, expected, strict=True):
        assert (ours is None) == (theirs is None)
        if ours is not None:
            torch.testing.assert_close(ours, theirs, rtol=1e-9, atol=1e-10)


def assert_trains_alike(ours, stock, *args):
    losses = []
    for conv in (ours, stock):
        optimizer = torch.optim.SGD(conv.parameters(), 0.1, momentum=0.9, weight_decay=0.01)
        for _ in range(5):
            optimizer.zero_grad()
            losses.append(sum((out - 1).square().mean() for out in tree_leaves(conv(*args))))
            losses[-1].backward()
            optimizer.step()
    assert losses[4] < losses[0]
    assert_near(torch.stack(losses[:5]), torch.stack(losses[5:]), slack=1000)
    used = [[p for p in conv.parameters() if p.grad is not None] for conv in (ours, stock)]
    assert_same(*used)


def assert_near_float64(conv, dtype, *args):
    """A layer cast to `dtype` gives that type, and about the numbers of its float64 self."""

    def cast(kind):
        def convert(t):
            floats = torch.is_tensor(t) and t.is_floating_point()
            return t.detach().to(dtype).to(kind).requires_grad_() if floats else t

        return results(conv.to(dtype).to(kind), *torch.utils._pytree.tree_map(convert, args))

    def joined(kind):
        """A whole gradient may be 0 but for rounding, so they go together."""
        out, *grads = (t for t in cast(kind) if t is not None)
        assert {t.dtype for t in (out, *grads)} == {kind}
        return out, torch.cat([grad.flatten() for grad in grads])

    actual, expected = joined(dtype), tracked(joined, torch.float64)
    assert_near(actual[0], expected[0], slack=2)
    assert_near(actual[1], expected[1], slack=4)
