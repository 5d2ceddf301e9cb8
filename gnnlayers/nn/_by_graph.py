"""What the layers that take a `batch` vector share."""

from typing import Any

from torch import Tensor

from gnnlayers._backend import (
    FLOATS,
    as_count,
    check_index,
    check_tensor,
    fall_back,
    why_without_kernels,
)
from gnnlayers.graph import CSR, groups_of, index_csr


def suits_kernels(who: str, x: Any, batch: Any) -> bool:
    """False if PyG's code is to run. Without `batch` that is no fallback: it needs no kernel."""
    if batch is None:
        return False
    check_tensor("x", x)
    reason = None if x.dtype in FLOATS else f"x is {x.dtype}, not floating-point"
    if (reason := reason or why_without_kernels(x)) is not None:
        fall_back(who, reason)
    return reason is None


def graph_count(batch: Any, size: Any) -> Any:
    """`size`, or else what a loader has noted, which counts an empty last graph; or None."""
    groups = groups_of(batch) if size is None and isinstance(batch, Tensor) else None
    return size if groups is None else groups.size


def batch_csr(x: Tensor, batch: Any, size: Any, name: str) -> CSR:
    """The rows of x as edges to their graphs. `name` is that of the argument `size`."""
    if (size := graph_count(batch, size)) is None:
        check_index("batch", batch, x.shape[:1], x.device)
        size = max(int(batch.max()) + 1, 0) if batch.numel() else 0
    return index_csr("batch", batch, x.shape[:1], as_count(name, size), x.device)
