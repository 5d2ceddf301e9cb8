"""Tensors in any form, and edited in place."""

import contextlib

import torch
from torch_geometric import EdgeIndex
from torch_geometric.nn import MessagePassing

import gnnlayers

from differential.trial import feature, gradients, loss, pattern
from forms import FALL_BACK, FORMS


def allowing(form):
    return gnnlayers.strict(False) if form in FALL_BACK else contextlib.nullcontext()


def freeze_some(trial, layer, tensors):
    share = trial.pick([0, 0.5, 1])
    for parameter in layer.parameters():
        parameter.requires_grad_(trial.draws.random() >= share)
    for tensor in tensors.values():
        tensor.requires_grad_(tensor.requires_grad and trial.draws.random() < 0.8)


# Forms of input


@feature(draws=78)
def frozen(trial):
    layer, tensors = trial.layer(), trial.inputs()
    freeze_some(trial, layer, tensors)
    return trial.results(layer, tensors)


@feature(draws=130)
def form_of_an_input(trial):
    tensors, form = trial.inputs(), trial.pick(FORMS)
    name = trial.pick(name for name, tensor in tensors.items() if tensor.requires_grad)
    if form == "zero" and {"min", "max"} & {*map(str, trial.case.options.values())}:
        form = "negated"  # PyG loses part of the gradient of an extreme that is 0
    if form == "zero" and name == "edge_weight":
        form = "negated"  # and has none for a degree of 0
    tensors[name] = FORMS[form](tensors[name].detach()).requires_grad_()
    # Only torch multiplies by a sparse matrix, and only a subclass knows what it holds.
    by_type = trial.case.name in ("HeteroDictLinear", "HGTConv")
    with allowing("halved" if form == "sparse" and by_type else form):
        return trial.results(None, tensors)


@feature(draws=130)
def form_of_a_parameter(trial):
    layer, form = trial.layer(), trial.pick(f for f in FORMS if f not in ("zero", "expanded"))
    name, value = trial.pick(layer.named_parameters())
    changed = FORMS[form](value.detach())
    owner, _, attribute = name.rpartition(".")
    layer.get_submodule(owner)._parameters[attribute] = changed.requires_grad_()
    with allowing("halved" if form == "sparse" else form):
        return trial.results(layer)


@feature(draws=130)
def form_of_a_gradient(trial):
    layer, tensors, form = trial.layer(), trial.inputs(), trial.pick(FORMS)
    out = trial.case.call(layer, tensors)[0]
    with allowing(form):
        given = [*tensors.values(), *layer.parameters()]
        return gradients(out, given, grad_outputs=FORMS[form](pattern(out)))


_INDEX_FORMS = {
    name: FORMS[name] for name in ("transposed", "shifted", "negated", "halved", "tagged")
}
_INDEX_FORMS |= {
    "int32": lambda t: t.int(),
    "uint8": lambda t: t.byte(),
    "EdgeIndex": lambda t: EdgeIndex(t) if t.dim() == 2 else t,
}


@feature(draws=78)
def form_of_an_index(trial):
    """PyG gets the plain one, since it has wrong gradients on int32."""
    tensors, form = trial.inputs(), trial.pick(_INDEX_FORMS)
    for name, tensor in tensors.items():
        if not trial.is_stock and not tensor.is_floating_point():
            tensors[name] = _INDEX_FORMS[form](tensor)
    layer = trial.layer()
    hooked = trial.pick([False, True]) and isinstance(layer, MessagePassing)
    hooked = hooked and form not in ("halved", "EdgeIndex")  # which PyG's code reads its own way
    if hooked:
        layer.register_message_forward_hook(lambda *_: None)
    with gnnlayers.strict(not hooked):
        outs, grads = trial.results(layer, tensors)
    return [out for out in outs if out.is_floating_point()], grads


@feature(falls_back=True, draws=52)
def complex_numbers(trial):
    assert "RGCN" not in trial.case.name  # PyG takes them for ids, so this is left out
    layer = trial.layer().to(torch.complex128)
    tensors = trial.inputs()
    tensors["x"] = (tensors["x"].detach() * (1 + 2j)).conj().requires_grad_()
    if "x_dst" in tensors:
        tensors["x_dst"] = tensors["x_dst"].detach() * 1j
    return trial.results(layer, tensors)


# Editing in place


@feature(draws=260)
def edited_in_place(trial):
    layer, leaves = trial.layer(), trial.inputs()
    freeze_some(trial, layer, leaves)
    tensors = {name: leaf.clone() for name, leaf in leaves.items()}
    outs = trial.case.call(layer, tensors)
    if trial.case.keywords and trial.pick([False, True]):
        outs = outs[-1:]  # the returned weights alone
    if trial.case.name == "GINEConv" and not leaves["edge_attr"].requires_grad:
        del tensors["edge_attr"]  # a difference that the manual lists
    for tensor in (*tensors.values(), *outs):
        if trial.pick([False, False, True]):
            tensor.mul_(-3 if tensor.is_floating_point() else 0)
    return gradients(loss(outs), [*leaves.values(), *layer.parameters()])


@feature(draws=78)
def parameter_edited(trial):
    """As by an optimizer's step between two backward passes."""
    assert trial.case.name not in (
        "GINConv",
        "GINEConv",
        "FastRGCNConv",
        "RGATConv",
    )  # see the manual
    layer, tensors = trial.layer(), trial.inputs()
    tensors["x"].requires_grad_(trial.pick([False, True]))
    total = loss(trial.case.call(layer, tensors))
    with torch.no_grad():
        trial.pick(layer.parameters()).add_(1)
    return gradients(total, [*tensors.values(), *layer.parameters()])


@feature()
def result_is_no_view(trial):
    """FSDP relies on that. Where PyG's result is a view, this raises and so is left out."""
    out = trial.case.call(trial.layer(), trial.inputs())[0]
    assert out._base is None
    return out
