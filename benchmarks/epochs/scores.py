"""The ways to train a model, and how a run's results compare."""

import statistics
from typing import Any

from benchmarks.harness import OURS

ALONE, PEERS = "accelerate alone", ("PyG", "PyG compiled")

Row = dict[str, Any]  # of one model


def best_peer(row: Row, key: str = "ms") -> float:
    return min(row["results"][peer][key] for peer in PEERS if peer in row["results"])


def speed_up(row: Row, way: str = OURS) -> float:
    return best_peer(row) / row["results"][way]["ms"]


def mean_speed_up(rows: list[Row], way: str = OURS) -> float:
    return statistics.geometric_mean(speed_up(row, way) for row in rows)
