"""Ops with the signatures of the libraries that they come from."""

from gnnlayers.ops.matmul import gather_mm, grouped_matmul, segment_matmul
from gnnlayers.ops.sort import index_sort

__all__ = ["gather_mm", "grouped_matmul", "index_sort", "segment_matmul"]
