"""Reads a GPU's counters with Nsight Compute for one step of each case, to show what bounds it."""

import argparse
import csv
import json
import re
import subprocess
import sys
import tempfile
from collections import Counter
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import torch

from benchmarks import machine
from benchmarks.cases import CASES
from benchmarks.harness import OURS, Case

# So few fit one pass, which spares replaying each kernel.
_METRICS = {
    "gpu__time_duration.sum": "ns",
    "dram__bytes.sum": "memory_bytes",
    "lts__t_sectors.sum": "l2_sectors",
    "smsp__issue_active.avg.pct_of_peak_sustained_elapsed": "issuing",
}
_SECTOR_BYTES = 32
# What `torch.cuda._sleep` launches. A case begins with one for each step that it takes in a call.
_SEPARATOR = "spin_kernel"


def _profile(cases: list[Case]) -> None:
    for case in cases:
        torch.manual_seed(0)
        torch.set_float32_matmul_precision("high" if case.tf32 else "highest")
        contest = case.build(torch.device("cuda"))
        step = contest.steps[OURS]
        for _ in range(2):
            step()
        torch.cuda.synchronize()
        with torch.cuda.profiler.profile():
            for _ in range(contest.steps_in_call):
                torch.cuda._sleep(1)
            step()
            torch.cuda.synchronize()


def _summary(kernels: dict[str, Counter[str]]) -> dict[str, Any]:
    """Of a step's launches, and of the kernel that takes longest in all."""
    steps = kernels.pop(_SEPARATOR)["launches"]

    def rates(sums: Counter[str]) -> dict[str, float]:
        return {
            "ms": sums["ns"] / 1e6 / steps,
            "launches": sums["launches"] / steps,
            "memory_tb_s": sums["memory_bytes"] / sums["ns"] / 1e3,
            "l2_tb_s": _SECTOR_BYTES * sums["l2_sectors"] / sums["ns"] / 1e3,
            "issuing": sums["issuing"] / sums["ns"] / 100,
        }

    name = max(kernels, key=lambda name: kernels[name]["ns"])
    return rates(sum(kernels.values(), Counter())) | {
        "longest": {"name": name, **rates(kernels[name])}
    }


def summaries(lines: Iterable[str]) -> list[dict[str, Any]]:
    """One for each case in ncu's CSV, which has a line for each launch and metric."""
    launches: dict[tuple[str, str], dict[str, float]] = {}
    for row in csv.DictReader(line for line in lines if line.startswith('"')):
        values = launches.setdefault((row["ID"], row["Kernel Name"]), {"launches": 1})
        values[_METRICS[row["Metric Name"]]] = float(row["Metric Value"].replace(",", ""))
    cases: list[dict[str, Counter[str]]] = []
    for (_, name), values in launches.items():
        if name == _SEPARATOR and (not cases or len(cases[-1]) > 1):
            cases.append({})
        values["issuing"] *= values["ns"]
        cases[-1].setdefault(name, Counter()).update(values)
    return [*map(_summary, cases)]


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.counters", description=__doc__)
    parser.add_argument("--cases", required=True, help="a regular expression")
    parser.add_argument("--output", type=Path, default=Path("counters.json"))
    parser.add_argument("--profiled", action="store_true", help=argparse.SUPPRESS)
    args = parser.parse_args()
    if not (cases := [case for case in CASES if re.search(args.cases, case.name)]):
        parser.error("--cases matches no case")
    if args.profiled:
        return _profile(cases)

    options = "--csv --print-units base --print-kernel-base function --profile-from-start off"
    options += f" --cache-control none --clock-control none --metrics {','.join(_METRICS)}"
    itself = sys.executable, "-m", "benchmarks.counters", "--profiled", "--cases", args.cases
    with tempfile.NamedTemporaryFile("r") as log:
        subprocess.run(["ncu", *options.split(), "--log-file", log.name, *itself], check=True)
        found = summaries(log)
    rows = [{"case": case.name, **row} for case, row in zip(cases, found, strict=True)]
    report = {**machine.describe(torch.device("cuda")), "cases": rows}
    args.output.write_text(json.dumps(report, indent=1) + "\n")


if __name__ == "__main__":
    main()
