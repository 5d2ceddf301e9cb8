"""Finds the releases' folders; see README.md."""

import json
from pathlib import Path

import pytest
import torch

RELEASES = sorted(path.parent for path in Path(__file__).parent.glob("*/api.json"))
assert RELEASES


def load(path):
    if path.suffix == ".json":
        return json.loads(path.read_text(encoding="utf-8"))
    return torch.load(path, weights_only=True)


def each_entry(file, part=None):
    """Runs a test for each `name` and `entry` in that file of each `release`."""
    cases = []
    for release in RELEASES:
        entries = load(release / file)[part] if part else load(release / file)
        entries = entries if isinstance(entries, dict) else dict.fromkeys(entries)
        cases += [
            pytest.param(release, name, entry, id=f"{release.name}-{name}")
            for name, entry in entries.items()
        ]
    return pytest.mark.parametrize(("release", "name", "entry"), cases)
