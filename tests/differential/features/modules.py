"""Hooks, children, subclasses and a module's life."""

import contextlib
import copy
import pickle

import torch
from torch.nn.modules import module as hooks
from torch.nn.utils import parametrizations, prune
from torch.utils import checkpoint
from torch.utils.flop_counter import FlopCounterMode
from torch_geometric.explain.algorithm.utils import clear_masks, set_masks
from torch_geometric.nn import Linear, MessagePassing

import gnnlayers

from differential.trial import Model, feature, gradients, loss, pattern


def linear_children(layer):
    return [(name, child) for name, child in layer.named_modules() if isinstance(child, Linear)]


# Hooks and children


def _recording(calls, name):
    """Each also changes what passes, in a way that mixes the rows."""

    def mixed(value):
        calls.append((name, value))
        return value + value.mean() if torch.is_tensor(value) else value

    return {
        "forward_hook": lambda module, args, out: mixed(out),
        "forward_pre_hook": lambda module, args: (mixed(args[0]), *args[1:]),
        "full_backward_hook": lambda module, ins, outs: calls.append((name, outs[0])),
        "full_backward_pre_hook": lambda module, outs: (mixed(outs[0]), *outs[1:]),
    }


@feature(falls_back=True, draws=130)
def hook_on_a_child(trial):
    layer, calls = trial.layer(), []
    name, child = trial.pick(layer.named_modules())
    kind, hook = trial.pick(_recording(calls, name).items())
    getattr(child, f"register_{kind}")(hook)
    return trial.results(layer), [value for _, value in calls if "backward" not in kind], len(calls)


@feature(falls_back=True)
def global_hook(trial):
    layer, calls = trial.layer(), []
    names = {module: name for name, module in layer.named_modules()}
    kind = trial.pick(["forward_hook", "forward_pre_hook", "full_backward_hook"])
    with getattr(hooks, f"register_module_{kind}")(lambda m, *_: calls.append(names[m])):
        return trial.results(layer), sorted(calls) if "backward" in kind else calls


@feature(falls_back=True, draws=78)
def changed_child(trial):
    layer = trial.layer()
    name, child = trial.pick(linear_children(layer))
    way = trial.pick(["pruned", "normed", "wrapped", "patched"])
    if way == "pruned":
        prune.l1_unstructured(child, "weight", 0.3)
    elif way == "normed":
        parametrizations.weight_norm(child)
    elif way == "wrapped":
        layer.set_submodule(name, torch.nn.Sequential(child, torch.nn.Softmax(-2)))
    else:
        child.forward = lambda x: Linear.forward(child, x).sin()
    return trial.results(layer)


@feature(falls_back=True)
def explainers_masks(trial):
    """First as `GNNExplainer` sets one, and then as Captum does."""
    layer, tensors, found = trial.layer(), trial.inputs(), []
    for learnt in (True, False):
        layer = trial.layer() if trial.is_stock else layer  # PyG's would not serve the second
        type(layer)._orig_propagate = MessagePassing.propagate  # nor after its parent was built
        leaf = torch.nn.Parameter(pattern(tensors["edge_index"][0]))
        set_masks(layer, leaf if learnt else leaf * 2, tensors["edge_index"])
        outs = trial.case.call(layer, tensors)
        clear_masks(layer)
        found += [outs, gradients(loss(outs), [leaf])]
    return found, trial.results(layer), list(layer.state_dict())


@feature(falls_back=True)
def subclassed(trial):
    step = trial.pick(["forward", "update", "propagate", "edge_updater"])
    base = trial.kind if not trial.accelerated else getattr(gnnlayers.nn, trial.case.name)

    class Mine(base):
        if step == "forward":

            def forward(self, *args, **keywords):
                return super().forward(*args, **keywords)

        if step == "update" and trial.case.name != "RGATConv":

            def update(self, inputs: torch.Tensor) -> torch.Tensor:
                return inputs.sin()

        if step == "propagate":

            def propagate(self, *args, **keywords):
                return super().propagate(*args, **keywords).sin()

        if step == "edge_updater":

            def edge_updater(self, *args, **keywords):
                return super().edge_updater(*args, **keywords).sin()

    base(**trial.case.options | ({"nn": Linear(1, 1)} if "nn" in trial.case.options else {}))
    # PyG keeps its generated code by the class's name.
    Mine.__name__ = f"{base.__module__.partition('.')[0]}_{base.__name__}_{step}_"
    return trial.results(trial.case.layer(Mine))


# A module's life


@feature(falls_back=True)
def lazy(trial):
    layer = trial.layer(lazy=True)
    if trial.pick([False, True]):
        layer.load_state_dict(trial.layer().state_dict())
    layer = copy.deepcopy(layer) if trial.pick([False, True]) else layer
    torch.manual_seed(0)
    first = trial.results(layer)
    with gnnlayers.strict():
        return first, trial.results(layer)


@feature()
def copied_after_a_call(trial):
    layer, tensors = trial.layer(), trial.inputs()
    with trial.pick([torch.inference_mode, torch.no_grad])():
        first = trial.case.call(layer, tensors)
    copy_of = trial.pick([copy.deepcopy, lambda layer: pickle.loads(pickle.dumps(layer))])
    return first, trial.results(copy_of(layer), tensors)


def _keeping_products():
    return checkpoint.create_selective_checkpoint_contexts([torch.ops.aten.mm.default])


@feature()
def checkpointed(trial):
    model, given = Model(trial.case, trial.layer()), list(trial.inputs().values())
    options = trial.pick([{}, {"context_fn": _keeping_products}])
    outs = checkpoint.checkpoint(model, *given, use_reentrant=False, **options)
    return outs, gradients(loss(outs), [*given, *model.parameters()])


@contextlib.contextmanager
def _deterministic():
    """Torch then fills new tensors with NaN."""
    torch.use_deterministic_algorithms(True, warn_only=True)
    try:
        yield
    finally:
        torch.use_deterministic_algorithms(False)


@feature(draws=78)
def in_a_context(trial):
    layer, tensors = trial.layer(), trial.inputs()
    contexts = [
        _deterministic,
        torch.autograd.detect_anomaly,
        torch.autograd.graph.save_on_cpu,
        torch.autograd.graph.allow_mutation_on_saved_tensors,
        lambda: torch.device("meta"),
        lambda: FlopCounterMode(display=False),
    ]
    with trial.pick(contexts)():
        return trial.results(layer, tensors)


@feature()
def without_values(trial):
    model, given = trial.model()
    if trial.pick([False, True]):
        outs = model.to("meta")(*(tensor.to("meta") for tensor in given))
    else:
        with torch._subclasses.FakeTensorMode(allow_non_fake_inputs=True) as mode:
            outs = model(*map(mode.from_tensor, given))
    return [(tuple(out.shape), str(out.dtype)) for out in outs]
