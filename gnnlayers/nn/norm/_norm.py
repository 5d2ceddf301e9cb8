"""What the norms by graph share."""

from typing import Any

import torch
from torch import Tensor

from gnnlayers._backend import cast, check_shape, check_tensor, fall_back, has_unusual_parameter
from gnnlayers.graph import CSR
from gnnlayers.nn._by_graph import batch_csr, suits_kernels
from gnnlayers.nn._pyg import DropIn


class NormByGraph(DropIn):
    """Goes before a PyG norm in a layer's bases."""

    def _graphs(self: Any, x: Any, batch: Any, size: Any, name: str = "batch_size") -> CSR | None:
        """The rows as edges to their graphs; None if this call goes to PyG's `forward`."""
        if not suits_kernels(who := type(self).__name__, x, batch):
            return None
        if x.dim() != 2:
            fall_back(who, "x does not have two axes")
        elif has_unusual_parameter(self):
            fall_back(who, "a parameter is sparse, or of a subclass that redefines torch's ops")
        else:
            return batch_csr(x, batch, size, name)
        return None


def with_channels(x: Tensor, *vectors: Tensor | None) -> tuple[Any, ...]:
    """x in the type of its product with a layer's vectors, and those with a value a channel."""
    dtype, found = x.dtype, []
    for vector in vectors:
        if vector is not None:
            check_tensor("x", x, vector.device)
            dtype = torch.promote_types(dtype, vector.dtype)
            if vector.shape != x.shape[1:]:
                check_shape("x", x, (None, None if vector.numel() == 1 else vector.numel()))
                vector = vector.reshape(-1).expand(x.shape[1])
        found.append(vector)
    return cast(x, dtype), *found
