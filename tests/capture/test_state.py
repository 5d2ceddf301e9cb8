"""What changes between two steps takes effect, and each call is exactly one step."""

import functools
from contextlib import nullcontext

import pytest
import torch
from torch import nn
from torch.nn import functional as F
from torch.optim import lr_scheduler
from torch.utils.checkpoint import checkpoint

import gnnlayers

from steps import WIDTH, Model, Twins, batches, replays, training_step


def reload(side):
    side.model.load_state_dict({k: v * 2 for k, v in side.model.state_dict().items()})


def reassign(side):
    side.model.head.weight.data = side.model.head.weight.data * 2


def replace_head(side):
    side.model.head = nn.Sequential(nn.Tanh(), side.model.head)


CHANGES = {
    "eval": lambda side: side.model.eval(),
    "eval of a child": lambda side: side.model.norm.eval(),
    "load_state_dict": reload,
    "new memory": reassign,
    "new child": replace_head,
    "frozen": lambda side: side.model.conv.requires_grad_(False),
    "attribute": lambda side: setattr(side.model, "gain", 0.5),
    "momentum": lambda side: setattr(side.model.norm, "momentum", 0.5),
    "module's hook": lambda side: side.model.head.register_forward_hook(lambda m, x, y: 2 * y),
    "tensor's hook": lambda side: side.model.head.weight.register_hook(lambda grad: 2 * grad),
    "rate": lambda side: side.optimizer.param_groups[0].update(lr=0.05),
    "optimizer's state": lambda side: side.optimizer.state.clear(),
    "cleared gradients": lambda side: side.model.zero_grad(),
}


@pytest.mark.parametrize("change", CHANGES)
def test_a_change_takes_effect(device, change):
    given = batches(7, device)
    twins = Twins(Model(), device).run(given[:3])
    for side in twins:
        CHANGES[change](side)
    assert twins.run(given[3:]).replays >= 3


def test_arguments_take_effect(device):
    def make_step(model, optimizer):
        inner = training_step(lambda both: model(both[0]) * both[1], optimizer)
        return lambda batch, weight: inner((batch, weight))

    twins = Twins(Model(), device, make_step)
    for number, batch in enumerate(batches(10, device)):
        twins(batch, 0.5 + number % 2)
        twins(batch, torch.tensor(number / 7, dtype=torch.float64))
    assert twins.replays >= 12


def test_a_number_that_never_repeats_is_reported(device, lenient):
    twins = Twins(Model(), device, lambda model, _: lambda batch, weight: model(batch) * weight)
    (batch,) = batches(1, device)
    with pytest.warns(gnnlayers.FallbackWarning, match="pass tensors"):
        [twins(batch, number / 7) for number in range(32)]


def test_a_branch_on_a_size_is_followed(device, lenient):
    class Branching(Model):
        def forward(self, batch):
            return super().forward(batch) * (2 if batch.num_nodes > 75 else 1)

    large, small = batches(4, device, nodes=(17, 22)), batches(1, device, nodes=(12, 15))
    twins = Twins(Branching(), device).run(large)
    assert twins.replays == 2
    with pytest.warns(gnnlayers.FallbackWarning, match="number of nodes"):
        twins.run(small)  # which would fit into that record


OPTIMIZERS = {
    name: functools.partial(getattr(torch.optim, name), lr=0.01, eps=1e-4)
    for name in ("Adam", "AdamW", "RMSprop", "Adagrad", "NAdam", "RAdam")
} | {
    "fused": functools.partial(torch.optim.AdamW, lr=0.01, eps=1e-4, fused=True),
    "nesterov": functools.partial(
        torch.optim.SGD, lr=0.01, momentum=0.9, nesterov=True, foreach=True
    ),
}


@pytest.mark.parametrize("name", OPTIMIZERS)
def test_optimizers_keep_their_numbers_and_state(device, name):
    twins = Twins(Model(), device, optimizer=OPTIMIZERS[name], tolerance=1e-6)
    assert twins.run(batches(5, device)).replays == 3
    plain, ours = (side.optimizer.state_dict() for side in twins)
    assert ours["param_groups"] == plain["param_groups"]
    torch.testing.assert_close(ours["state"], plain["state"])


@pytest.mark.parametrize("name", ["fused", "Adam"])
def test_a_steady_optimizer_follows_its_settings(device, name):
    """On a GPU, the fused one has a graph of its own after a few steps."""
    twins, given = (
        Twins(Model(), device, optimizer=OPTIMIZERS[name], tolerance=1e-6),
        batches(7, device),
    )
    twins.run(given)
    if device == "cuda":
        stage = twins.ours.step._records[0].program.tape.stages[0]
        assert (stage.then._graph is not None) == (name == "fused")
    for change in ("rate", "optimizer's state"):
        for side in twins:
            CHANGES[change](side)
        twins.run(given[2:])
    plain, ours = (side.optimizer.state_dict() for side in twins)
    assert ours["param_groups"] == plain["param_groups"]
    torch.testing.assert_close(ours["state"], plain["state"])


def scheduled(model, optimizer):
    schedule, inner = lr_scheduler.OneCycleLR(optimizer, 0.1, 9), training_step(model, optimizer)

    def step(batch):
        loss = inner(batch)
        schedule.step()
        return loss

    return step


def clipped(model, optimizer):
    def step(batch):
        loss = model(batch)
        loss.backward()
        norm = nn.utils.clip_grad_norm_(model.parameters(), 0.1)
        nn.utils.clip_grad_value_(model.parameters(), 0.02)
        optimizer.step()
        optimizer.zero_grad()
        return {"loss": loss, "norm": norm}

    return step


def accumulating(model, optimizer):
    def step(batch):
        model(batch).backward()

    return step


def averaged(model, optimizer):
    model.register_buffer("average", model.head.weight.detach().clone())

    def step(batch):
        model.train()
        optimizer.zero_grad(set_to_none=False)
        model(batch).backward()
        optimizer.step()
        with torch.no_grad():
            model.average.lerp_(model.head.weight.clamp_(-0.2, 0.2), 0.1)
            return model.eval().predict(batch)

    return step


def scaled(model, optimizer):
    scaler = torch.amp.GradScaler(model.head.weight.device.type, 4.0, growth_interval=2)

    def step(batch):
        optimizer.zero_grad()
        scaler.scale(loss := model(batch)).backward()
        scaler.unscale_(optimizer)
        nn.utils.clip_grad_norm_(model.parameters(), 0.5)
        scaler.step(optimizer)
        scaler.update()
        return loss, scaler.scale(loss)

    return step


@pytest.mark.parametrize("make_step", [scheduled, clipped, accumulating, averaged, scaled])
def test_steps_of_other_shapes(device, make_step):
    assert Twins(Model(), device, make_step).run(batches(6, device)).replays == 4


def test_accumulation_across_calls(device):
    twins = Twins(Model(), device, accumulating)
    for number, batch in enumerate(batches(9, device)):
        twins(batch)
        for side in twins if number % 3 == 2 else ():
            side.optimizer.step()
            side.optimizer.zero_grad()
    assert twins.replays == 6


@pytest.mark.parametrize("dropout", [0.0, 0.5])
def test_a_checkpoint_is_replayed_unless_it_draws(device, dropout):
    model, given = gnnlayers.accelerate(Model(dropout).to(device)), batches(3, device)

    @gnnlayers.capture(model, pad=True)
    def step(batch):
        checkpoint(lambda _: model(batch), batch.x, use_reentrant=False).backward()

    with pytest.raises(gnnlayers.FallbackError, match="rewinds") if dropout else nullcontext():
        [step(batch) for batch in given]
    assert replays(step) == (dropout == 0)


def test_assignments_reach_the_callers_arguments(device):
    model = Model().to(device).eval()

    @torch.no_grad()
    def function(batch, notes):
        batch.x = model.norm(batch.x)
        batch.mean = notes["last"] = batch.x.mean(0)

    step = gnnlayers.capture(model, pad=True)(function)
    for batch in batches(4, device):
        twin, notes = batch.clone(), {}
        step(batch, notes), function(twin, {})
        torch.testing.assert_close([batch.x, batch.mean, notes["last"]], [twin.x, *[twin.mean] * 2])
    assert replays(step) == 2


def test_a_counter_that_is_edited_through_data_takes_effect(device):
    def make_step(model, optimizer):
        model.register_buffer("epoch", torch.tensor(1, device=device))
        return training_step(lambda batch: model(batch) / (model.epoch + 1), optimizer)

    twins = Twins(Model(), device, make_step)
    for batch in batches(5, device):
        twins(batch)
        for side in twins:
            side.model.epoch.data += 1
    assert twins.replays == 3


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode, torch.enable_grad])
def test_scores_are_the_callers_to_keep(device, mode):
    model, given = gnnlayers.accelerate(Model().to(device).eval()), batches(5, device)
    step = gnnlayers.capture(model, pad=True)(lambda b: model.conv(b.x, b.edge_index))
    with mode():
        found = [step(batch) for batch in given]
        torch.testing.assert_close(found, [model.conv(b.x, b.edge_index) for b in given])
    assert replays(step) == 3
    if mode is torch.enable_grad:
        with pytest.raises(RuntimeError, match="call backward inside the step"):
            (found[-1].sum() + model.head.bias).backward()


def test_an_argument_gets_its_gradient(device):
    model = gnnlayers.accelerate(Model().to(device))
    step = gnnlayers.capture(model, pad=True)(lambda batch: model(batch).backward())
    for batch in batches(5, device):
        (expected,) = torch.autograd.grad(model(batch.requires_grad_("x")), batch.x)
        step(batch)
        torch.testing.assert_close(batch.x.grad, expected)
    assert replays(step) == 3


def test_dropout_draws_anew_and_backward_follows(device):
    weight = nn.Linear(1, 1, bias=False).double().to(device)
    nn.init.ones_(weight.weight)

    @gnnlayers.capture(weight, pad=True)
    def step(x):
        weight.zero_grad()
        out = F.dropout(weight(x), 0.25)
        out.sum().backward()
        return out.detach()

    outs = []
    for rows in range(4000, 4005):
        outs.append(step(torch.ones(rows, 1, dtype=torch.float64, device=device)))
        torch.testing.assert_close(weight.weight.grad.sum(), outs[-1].sum())
        assert outs[-1].count_nonzero().item() / rows == pytest.approx(0.75, abs=0.03)
    assert replays(step) == 3
    assert not torch.equal(outs[-1][:99], outs[-2][:99])


def test_attention_dropout_passes_the_check(device):
    conv = gnnlayers.nn.GATConv(WIDTH, 4, heads=2, dropout=0.5).double().to(device)
    step = gnnlayers.capture(conv, pad=True)(lambda b: conv(b.x, b.edge_index).sum().backward())
    for batch in batches(4, device):
        step(batch)
    assert replays(step) == 2
    assert all(parameter.grad.isfinite().all() for parameter in conv.parameters())


@pytest.mark.parametrize("inside", [False, True])
def test_autocast(device, inside):
    cast = functools.partial(torch.autocast, device, torch.bfloat16)
    make_step = (lambda model, o: training_step(cast()(model), o)) if inside else training_step
    twins = Twins(Model().float(), device, make_step, tolerance=0.05)
    for batch in batches(5, device, dtype=torch.float32):
        with cast(enabled=not inside):
            twins(batch)
    assert twins.replays == 3


def test_bad_arguments_are_named():
    with pytest.raises(TypeError, match=r"model must be.*@capture\(model, optimizer\)"):
        gnnlayers.capture(lambda batch: batch)
    with pytest.raises(TypeError, match="optimizer must be"):
        gnnlayers.capture(Model(), "adam")
