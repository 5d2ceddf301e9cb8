"""Times gnnlayers beside the peers that are installed, and fails if their results disagree."""

import argparse
import json
import re
import sys
from pathlib import Path
from typing import Any

import torch

from benchmarks import goals, harness, machine
from benchmarks.cases import CASES


def _summary(name: str, row: dict[str, Any]) -> str:
    if "failed" in row:
        return f"  {name:<18} failed: {row['failed'][:70]}"
    verdict = "" if row.get("agrees", True) else f"  DISAGREES by {row['error']:.1e}"
    memory = "" if row["peak_mib"] is None else f"{row['peak_mib']:>9.0f} MiB"
    return f"  {name:<18}{row['ms']:>11.3f} ms{memory}{verdict}"


def _rank(results: list[dict[str, Any]]) -> None:
    gaps = {
        case["case"]: case["results"][harness.OURS]["ms"] / case["goal_ms"]
        for case in results
        if case["goal_ms"]
    }
    if gaps:
        near = sum(gap <= goals.NEAR for gap in gaps.values())
        print(f"\n{near} of {len(gaps)} cases take at most {goals.NEAR} times their goal:")
    for name in sorted(gaps, key=lambda name: -gaps[name]):
        print(f"{gaps[name]:>7.2f}  {name}")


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
    report = {**machine.describe(device), "ceilings": machine.ceilings(device), "cases": results}
    for case in cases:
        results.append(found := harness.run(case, device, re.compile(args.peers), args.seconds))
        found["goal_ms"] = goals.goal_ms(found, device.type, report["device"])
        share = found["floor_ms"] / found["results"][harness.OURS]["ms"]
        print(f"{case.name}: floor {found['floor_ms']:.3f} ms, {share:.0%} of our time")
        print(*(_summary(*row) for row in found["results"].items()), sep="\n", flush=True)
        args.output.write_text(json.dumps(report, indent=1) + "\n")
    _rank(results)
    if not all(row.get("agrees", True) for case in results for row in case["results"].values()):
        sys.exit("some results disagree")


if __name__ == "__main__":
    main()
