"""Python's state around a step: a replay follows it, or the step is not replayed."""

import argparse
import collections
import dataclasses
import weakref

import numpy as np
import pytest
import torch

import gnnlayers

from steps import Model, Twins, batches, training_step


def test_outside_variables_take_effect(device, monkeypatch):
    options, table, weight = argparse.Namespace(beta=1.0), {"gamma": [1.0]}, 1.0

    def make_step(model, optimizer):
        return training_step(
            lambda b: model(b) * options.beta * table["gamma"][0] * weight, optimizer
        )

    twins, given = Twins(Model(), device, make_step), batches(3, device)
    twins.run(given)
    options.beta = 2.0
    twins.run(given)
    table["gamma"][0] = 0.3
    twins.run(given)
    weight = 0.5
    twins.run(given)
    monkeypatch.setattr("steps.SCALE", 3.0)
    assert twins.run(given).replays == 9


def test_a_variable_that_no_watch_finds_is_reported(device, lenient):
    hidden = torch.ones(1).numpy()

    def make_step(model, optimizer):
        return training_step(lambda batch: model(batch) * float(hidden[0]), optimizer)

    twins, given = Twins(Model(), device, make_step), batches(18, device)
    assert twins.run(given).replays == 16
    hidden[0] = 2
    with pytest.warns(gnnlayers.FallbackWarning, match="has changed since it was recorded.*mul"):
        twins.run(given[:3])


def test_side_effects_happen_once_a_call(device, lenient):
    model, seen = Model().to(device), []

    @gnnlayers.capture(model, pad=True)
    def step(batch):
        seen.append(model(batch).detach())

    with pytest.warns(gnnlayers.FallbackWarning, match="changes seen"):
        [step(batch) for batch in batches(6, device)]
    assert len(seen) == model.norm.num_batches_tracked == 6


def test_another_optimizer_is_not_built_in(device):
    model = Model().to(device)
    hidden = weakref.ref(optimizer := torch.optim.SGD(model.parameters(), 0.1))
    step = gnnlayers.capture(model, pad=True)(lambda b: (model(b).backward(), hidden().step()))
    with pytest.raises(gnnlayers.FallbackError, match="optimizer that was not passed"):
        [step(batch) for batch in batches(2, device)]
    assert optimizer is hidden()


def test_a_step_that_fetches_its_own_batch_loses_none(device, lenient):
    model, given = Model().to(device), iter(batches(5, device))
    step = gnnlayers.capture(model, pad=True)(lambda: model(next(given)))
    with pytest.warns(gnnlayers.FallbackWarning, match="can reach given"):
        [step() for _ in range(4)]
    assert len([*given]) == 1


class Defaults:
    step = 1.0


@dataclasses.dataclass(slots=True)
class Slotted:
    beta: float = 1.0


def with_class_attribute(value):
    return lambda: type("Options", (), {"beta": value})()


def with_own_attribute():
    def function():
        pass

    function.beta = 1.0
    return function


# How to make it, to read it and to change it.
HOLDERS = {
    "named step": (Defaults, lambda h: h.step, lambda h: setattr(h, "step", 3.0)),
    "set later": (
        argparse.Namespace,
        lambda h: getattr(h, "aux", 1),
        lambda h: setattr(h, "aux", 3),
    ),
    "computed name": (
        lambda: argparse.Namespace(w_1=1),
        lambda h: getattr(h, f"w_{len('a')}"),
        lambda h: setattr(h, "w_1", 3),
    ),
    "slots": (Slotted, lambda h: h.beta, lambda h: setattr(h, "beta", 3.0)),
    "deque": (lambda: collections.deque([1.0], 1), lambda h: h[0], lambda h: h.append(3.0)),
    "mapping": (lambda: collections.UserDict(a=1), lambda h: h["a"], lambda h: h.update(a=3)),
    "class's dict": (
        with_class_attribute({}),
        lambda h: h.beta.get(0, 1),
        lambda h: h.beta.update({0: len(h.beta) + 3}),
    ),
    "class's number": (
        with_class_attribute(np.float64(1)),
        lambda h: h.beta,
        lambda h: setattr(type(h), "beta", np.float64(3)),
    ),
    "function's": (with_own_attribute, lambda h: h.beta, lambda h: setattr(h, "beta", 3.0)),
}


@pytest.mark.parametrize("name", HOLDERS)
def test_a_value_is_followed_wherever_it_is_held(name):
    make, read, change = HOLDERS[name]
    holder, given = make(), batches(3, "cpu")
    twins = Twins(Model(), "cpu", lambda m, o: training_step(lambda b: m(b) * read(holder), o))
    twins.run(given)
    change(holder)
    assert twins.run(given).replays == 3


@pytest.mark.parametrize("inside", [False, True])
def test_a_rate_that_the_step_reads_is_never_stale(lenient, recwarn, inside):
    schedules = []

    def make_step(model, optimizer):
        schedules.append(schedule := torch.optim.lr_scheduler.StepLR(optimizer, 4))
        inner = training_step(model, optimizer)
        return lambda batch: (inner(batch), inside and schedule.step(), schedule.get_last_lr()[0])[
            ::2
        ]

    twins = Twins(Model(), "cpu", make_step)
    for batch in batches(9, "cpu"):
        twins(batch)
        for schedule in () if inside else schedules:
            schedule.step()
    assert (
        (twins.replays == 0)
        == inside
        == any("steps a scheduler" in str(w.message) for w in recwarn)
    )
