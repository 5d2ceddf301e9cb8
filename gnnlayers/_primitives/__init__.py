"""One file for each kernel, with its reference and its backward. Arguments are already checked."""

from gnnlayers._primitives import legacy, message_backward
from gnnlayers._primitives.attention import Attended, attention
from gnnlayers._primitives.attention_reference import Operands
from gnnlayers._primitives.batch_norm import BatchNorm, BatchNormBackward
from gnnlayers._primitives.bias import column_sums, with_bias
from gnnlayers._primitives.broadcast import broadcast, flat_rows
from gnnlayers._primitives.by_graph import graph_norm, subtract_by_graph
from gnnlayers._primitives.dropout import check_rate
from gnnlayers._primitives.live_rows import LARGEST_TABLE, LiveIndex, LiveSum, table_sum
from gnnlayers._primitives.matmul import (
    MANY_ROWS,
    Factors,
    Rows,
    grouped_matmul,
    segment_matmul,
    suits_segment_matmul,
    transposed_matmul,
    unsorted_matmul,
    weight_gradient,
)
from gnnlayers._primitives.message import ABSENT, Epilogue, Message, Operand
from gnnlayers._primitives.norm import WIDEST_NORM, LayerNorm, layer_norm
from gnnlayers._primitives.relational import (
    all_pair_products,
    cheapest_pairs,
    has_all_pairs,
    pair_products,
    relational_lookup,
    relational_sum,
    with_root_weight,
)
from gnnlayers._primitives.rspmm import degrees, rspmm, torchdrug_rspmm
from gnnlayers._primitives.scalers import degree_scalers, scaled_linear
from gnnlayers._primitives.sddmm import gather, sddmm
from gnnlayers._primitives.softmax import softmax
from gnnlayers._primitives.spgemm import Matrix, csr_of, spgemm
from gnnlayers._primitives.spmm import SpMM, aggregate, scatter, spmm
from gnnlayers._primitives.torch_sparse import multiply_directly, values_of, with_values
