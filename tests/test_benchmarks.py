import json
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]


def run(module, *options):
    # With the checkout last on the path, its sources hide no installed package.
    start = f"import sys; sys.path.append(sys.path.pop(0)); from benchmarks.{module} import main"
    subprocess.run([sys.executable, "-c", f"{start}; main()", *options], cwd=ROOT, check=True)


def test_the_command_checks_agreement_and_writes_json(tmp_path, device):
    output = tmp_path / "results.json"
    run(
        "__main__",
        "--device",
        device,
        "--cases",
        "matmul small",
        "--seconds",
        "0",
        "--output",
        output,
    )
    report = json.loads(output.read_text())
    (case,) = report["cases"]
    assert {"device", "torch", "gnnlayers"} <= set(report)
    assert {"ms", "peak_mib"} <= set(case["results"]["gnnlayers"])
    assert case["results"]["torch.mm loop"]["agrees"]

    # x, the upstream gradient and two results of their size; the weights and their gradient.
    rows, types, width, limits = 58_086, 90, 32, report["ceilings"]
    moving = 4 * (4 * rows * width + 2 * types * width**2) / limits["bandwidth"]
    multiplying = 6 * rows * width**2 / max(limits["float32"], limits.get("TF32", 0) / 3)
    assert case["floor_ms"] == pytest.approx(1000 * max(moving, multiplying))


def test_the_manuals_tables_are_those_of_the_stored_results(monkeypatch):
    monkeypatch.setattr(sys, "path", [*sys.path, str(ROOT)])
    from benchmarks import report

    for path in report.PAGES:
        page = path.read_text(encoding="utf-8")
        assert "| RGCNConv" in page
        assert report.rewritten(page.replace("| RGCNConv", "| stale")) == page


def test_whole_models_train_with_pygs_losses(tmp_path, device):
    output = tmp_path / "epochs.json"
    options = "--models", "SchNet|GraphConv", "--scale", "0.005", "--no-compile", "--seconds", "0"
    run("epochs.__main__", "--device", device, *options, "--output", output)
    rows = json.loads(output.read_text())["models"]
    assert [[*row["results"]] for row in rows] == [["gnnlayers", "accelerate alone", "PyG"]] * 2
    for result in (result for row in rows for result in row["results"].values()):
        assert len({*result["losses"]}) == 5
        assert result["error"] < 1e-3
        assert not result["fallbacks"]


def test_the_sweep_compares_every_layer_on_every_graph(tmp_path, device):
    output, triples = tmp_path / "sweep.json", tmp_path / "triples.txt"
    triples.write_text("a\tr\tb\nb\ts\tc\nc\tr\ta\n")
    graphs = "--graphs", "hub", "degree2", "--nodes", "50", "--files", triples
    run(
        "sweep",
        "--device",
        device,
        "--points",
        " 1x7 float32",
        *graphs,
        "--seconds",
        "0",
        "--output",
        output,
    )
    points = json.loads(output.read_text())["points"]
    layers = 11 + 12 + 2  # ours, fused, typed
    assert len({(point["graph"], point["layer"]) for point in points}) == 3 * layers
    assert all(point["error"] < 1e-4 for point in points)


def test_counters_are_added_up_by_case_and_kernel(monkeypatch):
    monkeypatch.setattr(sys, "path", [*sys.path, str(ROOT)])
    from benchmarks import counters

    launches = [
        ("spin_kernel", 9, 0, 0, 0),
        ("chunks", 1000, 2_000_000, 125_000, 40),
        ("merge", 2000, 0, 0, 1),
        ("chunks", 3000, 2_000_000, 375_000, 20),
        ("spin_kernel", 9, 0, 0, 0),
        ("spin_kernel", 9, 0, 0, 0),
        *[("merge", 500, 0, 0, 1)] * 2,
    ]
    lines = ["==PROF== Connected", '"ID","Kernel Name","Metric Name","Metric Value"']
    for number, (name, *values) in enumerate(launches):
        pairs = zip(counters._METRICS, values, strict=True)
        lines += [f'"{number}","{name}","{metric}","{value:,}"' for metric, value in pairs]
    first, second = counters.summaries(lines)
    assert (first["ms"], first["launches"], second["launches"]) == (0.006, 3, 1)
    rates = {"ms": 0.004, "launches": 2, "memory_tb_s": 1, "l2_tb_s": 4, "issuing": 0.25}
    assert first["longest"] == {"name": "chunks", **rates}
