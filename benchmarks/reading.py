"""Times `read_triples` and `KnowledgeGraphData` on generated files, with their peak memory.

python -m benchmarks.reading 1000000 10000000
"""

import argparse
import multiprocessing
import resource
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np

from gnnlayers.train import KnowledgeGraphData, read_triples


def _write(path: Path, count: int) -> None:
    """With ten triples for each entity, and 200 relations."""
    generator, bounds = np.random.default_rng(0), (count // 10 + 1, 200, count // 10 + 1)
    with path.open("w") as file:
        for start in range(0, count, 100_000):
            rows = generator.integers(bounds, size=(min(100_000, count - start), 3)).tolist()
            file.writelines(f"entity_{h}\trelation_{r}\tentity_{t}\n" for h, r, t in rows)


def _measure(read: Callable[[str], Any], path: Path, count: int) -> None:
    before, start = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss, time.perf_counter()
    read(str(path))
    seconds = time.perf_counter() - start
    mib = (resource.getrusage(resource.RUSAGE_SELF).ru_maxrss - before) / 1024
    print(f"{read.__name__:<20}{count:>12,} triples{seconds:>8.1f} s{mib:>8.0f} MiB", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("counts", type=int, nargs="+", help="numbers of triples")
    with tempfile.TemporaryDirectory() as folder:
        for count in parser.parse_args().counts:
            _write(path := Path(folder, "triples.tsv"), count)
            for read in (read_triples, KnowledgeGraphData):
                # A process for each, since the peak cannot be reset.
                fork = multiprocessing.get_context("fork")
                (process := fork.Process(target=_measure, args=(read, path, count))).start()
                process.join()


if __name__ == "__main__":
    main()
