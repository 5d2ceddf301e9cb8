"""`Graph`, its groupings, and the cache that plain index tensors go through."""

from gnnlayers.graph._cache import clear_cache, set_cache_enabled
from gnnlayers.graph.graph import Graph

__all__ = ["Graph", "clear_cache", "set_cache_enabled"]
