"""Trains configs over several seeds and prints the mean and spread of their test metrics.

python -m benchmarks.accuracy rgcn_aifb rgcn_mutag --seeds 10 --root data
"""

import argparse
import contextlib
import io
import logging
import statistics
import tempfile
from unittest import mock

from gnnlayers.nn._pyg import FusedConv
from gnnlayers.train.cli import run


def fit_and_test(config: str, seed: int, root: str) -> dict[str, float]:
    """Runs `gnnlayers fit` silently, keeps none of its files, and returns its test metrics."""
    with tempfile.TemporaryDirectory() as runs, contextlib.redirect_stdout(io.StringIO()):
        return run(
            [
                "fit",
                f"--config={config}",
                f"--seed_everything={seed}",
                f"--data.root={root}",
                f"--trainer.logger.save_dir={runs}",
                "--trainer.enable_progress_bar=false",
            ]
        )


def summary(values: list[float]) -> str:
    """Formats the mean, the sample standard deviation and the range."""
    spread = f" +- {statistics.stdev(values):.4f}" if len(values) > 1 else ""
    return f"{statistics.mean(values):.4f}{spread}  ({min(values):.4f} to {max(values):.4f})"


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("configs", nargs="+", help="config names or files")
    parser.add_argument("--seeds", type=int, default=10, help="use seeds 0 to SEEDS - 1")
    parser.add_argument("--root", default="data", help="the folder of data sets")
    parser.add_argument("--pyg", action="store_true", help="run the layers on PyG's own code")
    args = parser.parse_args()
    if args.seeds < 1:
        parser.error("--seeds must be at least 1")

    logging.disable(logging.INFO)
    if args.pyg:
        mock.patch.object(FusedConv, "_why_unfused", return_value="--pyg is given").start()
    for config in args.configs:
        results = [fit_and_test(config, seed, args.root) for seed in range(args.seeds)]
        print(f"{config}, {args.seeds} seeds")
        for metric in results[0]:
            print(f"  {metric:<14} {summary([result[metric] for result in results])}", flush=True)


if __name__ == "__main__":
    main()
