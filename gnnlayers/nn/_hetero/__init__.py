"""Runs the layers of many edge types as one. docs/architecture.md has the tour."""

from gnnlayers.nn._hetero.groups import Call, convolve
