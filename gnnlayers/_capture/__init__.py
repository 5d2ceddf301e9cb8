"""`capture`: a user's step, padded, checked and replayed. docs/architecture.md has the tour."""

from gnnlayers._capture.step import capture

__all__ = ["capture"]
