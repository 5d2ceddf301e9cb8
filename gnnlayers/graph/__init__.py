"""`Graph`, and the cache that plain index tensors go through.

`__all__` is public. The other names are for the rest of the library.
"""

from gnnlayers._backend.core import work_length
from gnnlayers.graph._arguments import (
    as_csr,
    by_target,
    incoming_edges,
    index_csr,
    sampled_csr,
    stated_size,
    typed_csr,
)
from gnnlayers.graph._cache import cached, clear_cache, offer, set_cache_enabled
from gnnlayers.graph._groups import Groups, groups_of, note_groups
from gnnlayers.graph._ptr import CheckPtr, checked_ptr, segments
from gnnlayers.graph._ranges import (
    as_ids,
    check_inferred,
    check_ranges,
    check_size,
    inferred_sizes,
    value_ranges,
)
from gnnlayers.graph._sparse import as_matrix, index_tensors, pattern_of
from gnnlayers.graph._stray import has_stray_ids, renumbered, restored
from gnnlayers.graph.build_csr import Arrays, BuildCSR, checked_index, count_below, sort
from gnnlayers.graph.csr import CSR, EDGE, RELATION, SOURCE, TARGET
from gnnlayers.graph.graph import Graph, graph_of
from gnnlayers.graph.hetero import Block, Segments, joined_csr, on_device, segments_of
from gnnlayers.graph.incoming import EdgeFinder, EdgeList, Incoming
from gnnlayers.graph.packed import MOST_INCREMENTS, Field, Selection, Tables, gather_fields
from gnnlayers.graph.packed_csr import PackedCSR
from gnnlayers.graph.pairs import (
    find_pairs,
    pair_keys,
    pair_nodes,
    pair_shares,
    pairs_at,
    with_all_pairs,
    with_pairs,
)
from gnnlayers.graph.sampling import Sampling, Seeds, new_hops, select_on_host
from gnnlayers.graph.sampling_reference import Sampled

__all__ = ["Graph", "clear_cache", "set_cache_enabled"]
