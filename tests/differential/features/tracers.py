"""Tracers. What they record has to serve another graph."""

import io

import pytest
import torch
from torch.fx.experimental.proxy_tensor import make_fx

from differential.trial import feature, gradients, loss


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
    found = _on_another_graph(trial, program, 3)
    # PyG's own trace freezes some branches, so if it runs, ours is held to the layer itself.
    return _on_another_graph(trial, model, 3) if trial.is_stock else found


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
    onnxruntime = pytest.importorskip("onnxruntime")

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
