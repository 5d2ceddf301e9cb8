"""Tracers. What they record has to serve another graph."""

import io

import torch
from torch.fx.experimental.proxy_tensor import make_fx

from differential.trial import feature, gradients, loss
from support import through_onnx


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
    def single(tensors):
        return tuple(t.float() if t.is_floating_point() else t for t in tensors)

    (model, given), other = trial.model(), trial.case.tensors(1).values()
    return through_onnx(model.float().eval(), model.names, single(given), single(other), dynamo)


@feature(falls_back=True, draws=26, tolerance=1e-4)
def onnx_by_tracing(trial):
    return _through_onnx(trial, dynamo=False)


@feature(falls_back=True, draws=4, tolerance=1e-4)
def onnx_by_export(trial):
    return _through_onnx(trial, dynamo=True)
