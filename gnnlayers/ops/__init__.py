"""Ops with the signatures of the libraries that they come from. `__all__` is public."""

from gnnlayers.ops.attention import dot_attention, gat_attention, gatv2_attention
from gnnlayers.ops.csr import csrmask, csrmm, csrsum
from gnnlayers.ops.matmul import gather_mm, grouped_matmul, segment_matmul
from gnnlayers.ops.messages import gsddmm, gspmm
from gnnlayers.ops.propagate import propagate
from gnnlayers.ops.relational import generalized_rspmm, rspmm
from gnnlayers.ops.sampled import sampled_add, sampled_div, sampled_mul, sampled_sub
from gnnlayers.ops.sampling import Sample, check_fan_outs, sample_neighbors
from gnnlayers.ops.scatter import (
    scatter,
    scatter_add,
    scatter_log_softmax,
    scatter_logsumexp,
    scatter_max,
    scatter_mean,
    scatter_min,
    scatter_mul,
    scatter_softmax,
    scatter_std,
    scatter_sum,
)
from gnnlayers.ops.segment import segment_reduce
from gnnlayers.ops.segment_scatter import (
    gather_coo,
    gather_csr,
    segment_add_coo,
    segment_add_csr,
    segment_coo,
    segment_csr,
    segment_max_coo,
    segment_max_csr,
    segment_mean_coo,
    segment_mean_csr,
    segment_min_coo,
    segment_min_csr,
    segment_sum_coo,
    segment_sum_csr,
)
from gnnlayers.ops.softmax import edge_softmax, softmax_csr
from gnnlayers.ops.sort import index_sort
from gnnlayers.ops.sparse import generalized_spmm, masked_matmul, sparse_matmul

__all__ = [
    "Sample",
    "csrmask",
    "csrmm",
    "csrsum",
    "dot_attention",
    "edge_softmax",
    "gat_attention",
    "gather_coo",
    "gather_csr",
    "gather_mm",
    "gatv2_attention",
    "generalized_rspmm",
    "generalized_spmm",
    "grouped_matmul",
    "gsddmm",
    "gspmm",
    "index_sort",
    "masked_matmul",
    "propagate",
    "rspmm",
    "sample_neighbors",
    "sampled_add",
    "sampled_div",
    "sampled_mul",
    "sampled_sub",
    "scatter",
    "scatter_add",
    "scatter_log_softmax",
    "scatter_logsumexp",
    "scatter_max",
    "scatter_mean",
    "scatter_min",
    "scatter_mul",
    "scatter_softmax",
    "scatter_std",
    "scatter_sum",
    "segment_add_coo",
    "segment_add_csr",
    "segment_coo",
    "segment_csr",
    "segment_matmul",
    "segment_max_coo",
    "segment_max_csr",
    "segment_mean_coo",
    "segment_mean_csr",
    "segment_min_coo",
    "segment_min_csr",
    "segment_reduce",
    "segment_sum_coo",
    "segment_sum_csr",
    "softmax_csr",
    "sparse_matmul",
]
