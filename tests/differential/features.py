"""What users do with a layer. A feature takes a `Trial`, and returns what is to be compared."""

import contextlib
import copy
import io
import pickle
import random
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch.autograd import forward_ad
from torch.fx.experimental.proxy_tensor import make_fx
from torch.nn.modules import module as hooks
from torch.nn.utils import parametrizations, prune
from torch.utils import checkpoint
from torch.utils.flop_counter import FlopCounterMode
from torch_geometric import EdgeIndex
from torch_geometric.explain.algorithm.utils import clear_masks, set_masks
from torch_geometric.nn import Linear, MessagePassing

import gnnlayers

from differential.cases import Case, stock_class
from forms import FALL_BACK, FORMS, Tagged


class Feature(NamedTuple):
    run: object
    falls_back: bool  # whether it may; all others run under `strict()`
    draws: int  # of the quick slice
    tolerance: float


FEATURES = {}


def feature(falls_back=False, draws=39, tolerance=1e-8):
    def register(run):
        FEATURES[run.__name__] = Feature(run, falls_back, draws, tolerance)
        return run

    return register


@dataclass
class Trial:
    """One side of a comparison. Both sides make the same random choices."""

    case: Case
    kind: type
    accelerated: bool = False

    def __post_init__(self):
        self.draws = random.Random(self.case.seed)
        self.is_stock = self.kind is stock_class(self.case.name) and not self.accelerated

    def pick(self, choices):
        return self.draws.choice(list(choices))

    def layer(self, lazy=False):
        layer = self.case.layer(self.kind, lazy)
        return gnnlayers.accelerate(layer) if self.accelerated else layer

    def inputs(self, *variant):
        tensors = self.case.tensors(*variant)
        return {name: t.requires_grad_(t.is_floating_point()) for name, t in tensors.items()}

    def results(self, layer=None, tensors=None):
        """The outputs, and the gradients of whatever wants one."""
        layer = self.layer() if layer is None else layer
        tensors = tensors or self.inputs()
        outs = self.case.call(layer, tensors)
        return outs, gradients(loss(outs), [*tensors.values(), *layer.parameters()])

    def model(self):
        """A module of plain positional tensors, and those."""
        return Model(self.case, self.layer()), tuple(self.case.tensors().values())

    def of_x(self):
        """The first output as a function of x, and x."""
        layer, tensors = self.layer(), self.case.tensors()
        return lambda x: self.case.call(layer, tensors | {"x": x})[0], tensors["x"]


class Model(torch.nn.Module):
    def __init__(self, case, layer):
        super().__init__()
        self.case, self.layer, self.names = case, layer, list(case.tensors())

    def forward(self, *tensors):
        return tuple(self.case.call(self.layer, dict(zip(self.names, tensors, strict=True))))


def pattern(like):
    return (
        torch.arange(like.numel(), dtype=torch.float64, device=like.device).sin().view(like.shape)
    )


def loss(outs):
    return sum((out * pattern(out)).sum().real for out in outs if out.requires_grad)


def gradients(total, tensors, **options):
    wanted = [tensor for tensor in tensors if getattr(tensor, "requires_grad", False)]
    return torch.autograd.grad(total, wanted, materialize_grads=True, **options)


def allowing(form):
    return gnnlayers.strict(False) if form in FALL_BACK else contextlib.nullcontext()


def freeze_some(trial, layer, tensors):
    share = trial.pick([0, 0.5, 1])
    for parameter in layer.parameters():
        parameter.requires_grad_(trial.draws.random() >= share)
    for tensor in tensors.values():
        tensor.requires_grad_(tensor.requires_grad and trial.draws.random() < 0.8)


def linear_children(layer):
    return [(name, child) for name, child in layer.named_modules() if isinstance(child, Linear)]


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


_INDEX_FORMS = {name: FORMS[name] for name in ("transposed", "shifted", "negated", "halved")} | {
    "tagged": lambda t: t.as_subclass(Tagged),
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


# Derivatives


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


# Tracers. What they record has to serve another graph.


def _on_another_graph(trial, program, more=0):
    given = list(trial.inputs(1, more).values())
    outs = program(*given)
    return outs, gradients(loss(outs), given)


@feature(falls_back=True)
def jit_traced(trial):
    model, given = trial.model()
    torch.jit.save(torch.jit.trace(model, given, check_trace=False), file := io.BytesIO())
    file.seek(0)
    program = torch.jit.load(file)
    assert "gnnlayers::" not in str(program.inlined_graph)
    # PyG's own trace freezes some branches, so it is held to the layer itself.
    return _on_another_graph(trial, model if trial.is_stock else program, 3)


@feature(draws=13)
def fx_traced(trial):
    model, given = trial.model()
    return _on_another_graph(trial, make_fx(lambda *given: model(*given))(*given))


@feature(draws=13)
def exported(trial):
    model, given = trial.model()
    return _on_another_graph(trial, torch.export.export(model, given).module())


@feature(draws=6)
def compiled(trial):
    torch.compiler.reset()
    model, _ = trial.model()
    return _on_another_graph(
        trial, model if trial.is_stock else torch.compile(model, backend="aot_eager")
    )


def _through_onnx(trial, dynamo):
    import onnxruntime

    def single(tensors):
        return tuple(t.float() if t.is_floating_point() else t for t in tensors)

    (model, given), file = trial.model(), io.BytesIO()
    options = {"input_names": model.names, "opset_version": 18, "dynamo": dynamo, "verbose": False}
    program = torch.onnx.export(
        model.float().eval(), single(given), None if dynamo else file, **options
    )
    saved = program.model_proto.SerializeToString() if dynamo else file.getvalue()
    session = onnxruntime.InferenceSession(saved, providers=["CPUExecutionProvider"])
    other = dict(zip(model.names, single(trial.case.tensors(1).values()), strict=True))
    feed = {needed.name: other[needed.name].cpu().numpy() for needed in session.get_inputs()}
    return [torch.tensor(out) for out in session.run(None, feed)]


@feature(falls_back=True, draws=26, tolerance=1e-4)
def onnx_by_tracing(trial):
    return _through_onnx(trial, dynamo=False)


@feature(falls_back=True, draws=4, tolerance=1e-4)
def onnx_by_export(trial):
    return _through_onnx(trial, dynamo=True)
