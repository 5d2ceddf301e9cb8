"""Higher derivatives, and transforms of functions."""

import torch
from torch.autograd import forward_ad

from differential.trial import feature, gradients, loss, pattern


@feature(draws=78)
def second_derivative(trial):
    layer, tensors = trial.layer(), trial.inputs()
    given, out = [*tensors.values(), *layer.parameters()], trial.case.call(layer, tensors)[0]
    # The derivative of `l1_loss` has a lazy zero as its own.
    criterion = trial.pick([torch.nn.functional.l1_loss, torch.nn.functional.mse_loss])
    first = gradients(criterion(out, pattern(out) + 0.1), given, create_graph=True)
    return gradients(sum(grad.square().sum() for grad in first), given)


@feature()
def backward_twice(trial):
    layer, tensors = trial.layer(), trial.inputs()
    total, given = loss(trial.case.call(layer, tensors)), [*tensors.values(), *layer.parameters()]
    return [gradients(total, given, retain_graph=True) for _ in range(2)]


@feature(falls_back=True, draws=78)
def batched_gradients(trial):
    (function, x), functional = trial.of_x(), torch.autograd.functional
    way = trial.pick(["reverse-mode", "forward-mode", "hessian"])
    if way == "hessian":
        return functional.hessian(lambda x: function(x).square().sum(), x, vectorize=True)
    return functional.jacobian(function, x, vectorize=True, strategy=way)


@feature(falls_back=True)
def forward_mode(trial):
    function, x = trial.of_x()
    with forward_ad.dual_level():
        return forward_ad.unpack_dual(function(forward_ad.make_dual(x, pattern(x)))).tangent


@feature(falls_back=True, draws=78)
def function_transform(trial):
    (function, x), func = trial.of_x(), torch.func
    return trial.pick(
        [
            lambda: func.jacrev(function)(x),
            lambda: func.jacfwd(function)(x),
            lambda: func.hessian(lambda x: function(x).square().sum())(x),
            lambda: func.functionalize(function)(x),
            lambda: func.vmap(function, -1)(torch.stack([x, x.cos()], -1)),
            lambda: func.vmap(lambda v: func.vjp(function, x)[1](v * function(x)))(x.flatten()[:2]),
        ]
    )()


@feature(falls_back=True, draws=78)
def vmap_over_any_inputs(trial):
    model, first = trial.model()
    axes = [0, *(trial.pick([0, 0, None]) for _ in first[1:])]
    trial.draws.shuffle(axes)
    both = zip(first, trial.case.tensors(1).values(), axes, strict=True)
    given = [a if axis is None else torch.stack([a, b]) for a, b, axis in both]
    outs = torch.vmap(model, tuple(axes))(*given)
    return outs, gradients(loss(outs), model.parameters())


@feature(falls_back=True)
def vmap_over_parameters(trial):
    model, given = trial.model()
    state = {name: torch.stack([p, p.cos()]).detach() for name, p in model.named_parameters()}

    def total(state):
        return torch.func.functional_call(model, state, given)[0].square().sum()

    return torch.vmap(torch.func.grad_and_value(total))(state)
