"""Trains whole models with gnnlayers and with PyG alone, and fails if their losses disagree."""

import argparse
import copy
import gc
import json
import re
import sys
import warnings
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

import gnnlayers
from benchmarks import machine
from benchmarks.epochs.scores import ALONE, PEERS, Row, mean_speed_up, speed_up
from benchmarks.epochs.trainings import TRAININGS, Training
from benchmarks.harness import OURS
from benchmarks.timing import MIB, times

_COMPARED_STEPS, _TOLERANCE = 5, 1e-3  # Adam turns rounding into whole steps, and runs drift apart
_WARM_EPOCHS = 2  # which compile, pack and record


def _epoch_of(training: Training, way: str, device: torch.device) -> Callable[[], Tensor]:
    """Trains a copy of the model for one more epoch, and gives each step's loss."""
    model: Any = copy.deepcopy(training.model).to(device)
    optimizer = torch.optim.Adam(model.parameters(), 1e-3, fused=True)
    if way == "PyG compiled":
        model = torch.compile(model, dynamic=training.is_dynamic)
    elif way != "PyG":
        gnnlayers.accelerate(model)

    def step(batch: Any) -> Tensor:
        optimizer.zero_grad()
        loss = training.loss(model, batch)
        loss.backward()
        optimizer.step()
        return loss.detach()

    batches = training.batches(way == OURS)
    if way == OURS:
        captured = gnnlayers.capture(model, optimizer, look_ahead=True)(step)
        return lambda: torch.stack([captured(batch) for batch in batches])
    return lambda: torch.stack([step(batch.to(device)) for batch in batches])


def _measure(training: Training, way: str, device: torch.device, seconds: float) -> dict[str, Any]:
    """Memory is the peak over the whole training, beyond the data that all ways share."""
    gnnlayers.clear_cache()
    torch.compiler.reset()
    gc.collect()
    on_gpu = device.type == "cuda"
    if on_gpu:
        torch.cuda.empty_cache()
        torch.cuda.reset_peak_memory_stats(device)
    before = torch.cuda.memory_allocated(device) if on_gpu else 0
    torch.manual_seed(0)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always", gnnlayers.FallbackWarning)
        epoch = _epoch_of(training, way, device)
        losses = torch.cat([epoch() for _ in range(_WARM_EPOCHS)])
        found = times(epoch, device, seconds)
    return found | {
        "peak_mib": (torch.cuda.max_memory_allocated(device) - before) / MIB if on_gpu else None,
        "losses": losses[:_COMPARED_STEPS].tolist(),
        "fallbacks": [str(w.message) for w in caught if w.category is gnnlayers.FallbackWarning],
    }


def compare(name: str, ways: list[str], device: torch.device, scale: float, seconds: float) -> Row:
    torch.manual_seed(0)
    training = TRAININGS[name](device, scale)
    results = {way: _measure(training, way, device, seconds) for way in ways}
    for result in results.values():
        pairs = zip(result["losses"], results["PyG"]["losses"], strict=True)
        result["error"] = torch.tensor([abs(own / pygs - 1) for own, pygs in pairs]).max().item()
    return {"model": name, "data": training.data, "results": results}


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.epochs", description=__doc__)
    parser.add_argument("--device", default="cuda" if torch.cuda.is_available() else "cpu")
    parser.add_argument("--models", default="", help="a regular expression; by default all")
    parser.add_argument("--scale", type=float, default=1.0, help="of the graphs and the batches")
    parser.add_argument("--no-compile", action="store_true", help="leave out compiled PyG")
    parser.add_argument("--seconds", type=float, default=1.0, help="to time each way for")
    parser.add_argument("--output", type=Path, default=Path("epochs.json"))
    args = parser.parse_args()
    if not (names := [*filter(re.compile(args.models).search, TRAININGS)]):
        parser.error(f"--models matches none of: {', '.join(TRAININGS)}")

    device, rows = torch.device(args.device), list[Row]()
    ways = [OURS, ALONE, *(PEERS[:1] if args.no_compile else PEERS)]
    report = {**machine.describe(device), "scale": args.scale, "models": rows}
    for name in names:
        rows.append(row := compare(name, ways, device, args.scale, args.seconds))
        print(f"{name}: {speed_up(row):.1f} times as fast")
        for way, result in row["results"].items():
            print(f"  {way:<18}{result['ms']:>9.1f} ms, losses off by {result['error']:.0e}")
            print(*[f"    {reason}\n" for reason in result["fallbacks"]], end="", flush=True)
        args.output.write_text(json.dumps(report, indent=1) + "\n")
    print(f"Geometric mean: {mean_speed_up(rows):.1f}")
    if not all(result["error"] <= _TOLERANCE for row in rows for result in row["results"].values()):
        sys.exit("some losses disagree")


if __name__ == "__main__":
    main()
