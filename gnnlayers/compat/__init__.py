"""Other libraries' spellings of our layers and ops."""

from gnnlayers.compat import nbfnet

__all__ = ["nbfnet"]
