"""Times gnnlayers beside the peers that are installed, and fails if their results disagree."""

import argparse
import json
import platform
import re
import sys
from pathlib import Path
from typing import Any

import torch

from benchmarks import harness
from benchmarks.cases import CASES
from gnnlayers._backend.modules import describe_builds
from gnnlayers._info import versions


def _device_name(device: torch.device) -> str:
    if device.type == "cuda":
        return torch.cuda.get_device_name(device)
    cpuinfo = Path("/proc/cpuinfo")
    model = re.search(r"model name\s*: (.*)", cpuinfo.read_text()) if cpuinfo.exists() else None
    return model[1] if model else platform.machine()


def _summary(name: str, row: dict[str, Any]) -> str:
    if "failed" in row:
        return f"  {name:<18} failed: {row['failed'][:70]}"
    verdict = "" if row.get("agrees", True) else f"  DISAGREES by {row['error']:.1e}"
    memory = "" if row["peak_mib"] is None else f"{row['peak_mib']:>9.0f} MiB"
    return f"  {name:<18}{row['ms']:>11.3f} ms{memory}{verdict}"


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
    parser.add_argument("--device", default="cuda" if torch.cuda.is_available() else "cpu")
    parser.add_argument("--cases", help="a regular expression; by default all that suit the device")
    parser.add_argument("--peers", default="", help="a regular expression; by default all")
    parser.add_argument("--seconds", type=float, default=1.0, help="to time each contender for")
    parser.add_argument("--output", type=Path, default=Path("benchmark.json"))
    args = parser.parse_args()

    device = torch.device(args.device)
    if device.type == "cuda":
        torch.cuda.set_device(device.index or 0)
    cases = [case for case in CASES if case.on_cpu or device.type != "cpu"]
    if args.cases is not None:
        cases = [case for case in CASES if re.search(args.cases, case.name)]
    if not cases:
        parser.error(f"--cases matches none of: {', '.join(case.name for case in CASES)}")

    results: list[dict[str, Any]] = []
    report = {"device": _device_name(device), **versions(), **describe_builds(), "cases": results}
    for case in cases:
        results.append(harness.run(case, device, re.compile(args.peers), args.seconds))
        print(
            case.name,
            *(_summary(*row) for row in results[-1]["results"].items()),
            sep="\n",
            flush=True,
        )
        args.output.write_text(json.dumps(report, indent=2) + "\n")
    if not all(row.get("agrees", True) for case in results for row in case["results"].values()):
        sys.exit("some results disagree")


if __name__ == "__main__":
    main()
