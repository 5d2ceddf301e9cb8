"""Times `KnowledgeGraphData` and `read_triples` beside pandas, on one core and generated files.

python -m benchmarks.reading 1000000 10000000
"""

import argparse
import multiprocessing
import resource
import statistics
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import pyarrow as pa
import torch

from gnnlayers.train import KnowledgeGraphData, read_triples


def _write(path: Path, count: int) -> None:
    """With ten triples for each entity, and 200 relations."""
    generator, bounds = np.random.default_rng(0), (count // 10 + 1, 200, count // 10 + 1)
    with path.open("w") as file:
        for start in range(0, count, 100_000):
            rows = generator.integers(bounds, size=(min(100_000, count - start), 3)).tolist()
            file.writelines(f"entity_{h}\trelation_{r}\tentity_{t}\n" for h, r, t in rows)


def _pandas(path: str) -> Any:
    """The least that it takes: parsing, and numbering the names."""
    frame = pd.read_csv(path, sep="\t", header=None)
    return pd.factorize(pd.concat([frame[0], frame[2]])), pd.factorize(frame[1])


def _measure(read: Callable[[str], Any], path: Path) -> tuple[float, float]:
    """Seconds, and peak extra MiB."""
    pa.set_cpu_count(1)
    torch.set_num_threads(1)
    before, start = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss, time.perf_counter()
    read(str(path))
    seconds = time.perf_counter() - start
    return seconds, (resource.getrusage(resource.RUSAGE_SELF).ru_maxrss - before) / 1024


def _report(path: Path, count: int, repeats: int) -> None:
    readers = {
        "pandas": _pandas,
        "KnowledgeGraphData": KnowledgeGraphData,
        "read_triples": read_triples,
    }
    runs: dict[str, list[tuple[float, float]]] = {name: [] for name in readers}
    for _ in range(repeats):
        for name, read in readers.items():
            # A process for each, since the peak cannot be reset.
            with multiprocessing.get_context("fork").Pool(1) as pool:
                runs[name].append(pool.apply(_measure, (read, path)))
    medians = {
        name: [*map(statistics.median, zip(*own, strict=True))] for name, own in runs.items()
    }
    for name, (seconds, mib) in medians.items():
        ratio = seconds / medians["pandas"][0]
        print(f"{name:<20}{count:>12,} triples{seconds:>7.1f} s{ratio:>6.2f}x{mib:>7.0f} MiB")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("counts", type=int, nargs="+", help="numbers of triples")
    parser.add_argument("--repeats", type=int, default=3, help="the median of so many runs")
    args = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        for count in args.counts:
            _write(path := Path(folder, "triples.tsv"), count)
            _report(path, count, args.repeats)


if __name__ == "__main__":
    main()
