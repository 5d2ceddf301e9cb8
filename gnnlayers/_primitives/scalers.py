"""The linear map after PNA, whose statistics each enter three times: scaled by 1, s and 1 / s.

s is the log of a node's degree over the mean of that log. The scaled copies are never built. Nodes
of one degree share one matrix, the scaled sum of the three, which takes a third of the arithmetic;
where those matrices would outweigh the features, the three products are scaled instead.
"""

import math

import torch
from torch import Tensor
from torch.nn import functional

from gnnlayers._backend import accumulator, modes
from gnnlayers._primitives.matmul import Factors, Rows, segment_matmul
from gnnlayers.graph import cached, sort

_LEAST_SCALE = 0.01


def degree_scalers(degree: Tensor, dtype: torch.dtype) -> Tensor:
    """[N, 3], from the numbers of edges, to which the boundary adds one."""
    logs = degree.to(accumulator(dtype)).log1p()
    scale = logs / logs.mean().clamp(min=torch.finfo(logs.dtype).tiny)  # 0 without any edge
    return torch.stack([torch.ones_like(scale), scale, 1 / scale.clamp(min=_LEAST_SCALE)], 1)


def _by_degree(
    degree: Tensor, edges: int, classes: int, batch: int, dtype: torch.dtype
) -> tuple[Tensor, Tensor, Tensor]:
    """The rows of [batch * N] in the order of their degrees; each class's `ptr` and scalers."""
    nodes = degree.shape[0]
    ordered, perm = sort(degree, edges + 1)
    rank = (ordered.diff(prepend=ordered[:1]) > 0).cumsum(0)
    first = torch.searchsorted(rank, torch.arange(classes + 1, device=rank.device), out_int32=True)
    starts = torch.arange(0, batch * nodes, nodes, dtype=torch.int32, device=rank.device)
    shared = degree_scalers(ordered, dtype).index_select(0, first[:-1].clamp(max=nodes - 1))
    return (perm[:, None] + starts).flatten(), first * batch, shared


def scaled_linear(
    features: Tensor,
    degree: Tensor,
    edges: int,
    weight: Tensor,
    bias: Tensor | None,
    scalers: Tensor | None = None,
) -> Tensor:
    """`features` is [B, N, 5 * D]: the input, and then each statistic. `weight` is [O, 13 * D]: for
    the input, and then for each channel, statistic and scaler. Gives [B * N, O].
    `scalers` [N, 3] stand in for those of `degree`."""
    (batch, nodes, width), outputs = features.shape, weight.shape[0]
    channels, rows = width // 5, features.flatten(0, 1)
    own = functional.pad(weight[:, :channels].T[None, None], (0, 0, 0, 0, 0, 0, 0, 2))
    scaled = weight[:, channels:].unflatten(1, (channels, 4, 3)).permute(3, 2, 1, 0)
    three = torch.cat([own, scaled], 1).flatten(1, 2)  # [scaler, width, outputs]; the first is 1

    # So many distinct degrees add up to at most the number of edges.
    classes = min(nodes, math.isqrt(2 * edges) + 2) if modes.is_eager() else 0
    if scalers is not None or not 0 < classes * outputs <= batch * nodes:
        biases = None if bias is None else functional.pad(bias, (0, 2 * outputs))
        product = segment_matmul(Factors(rows, three.transpose(0, 1).flatten(1), biases), None)
        scalers = degree_scalers(degree, rows.dtype) if scalers is None else scalers
        terms = product.view(batch, nodes, 3, outputs) * scalers[:, :, None]
        return terms.sum(2).flatten(0, 1).to(rows.dtype)

    perm, ptr, shared = cached(
        _by_degree, [degree], edges, classes, batch, rows.dtype, device=rows.device, constant=True
    )
    matrices = segment_matmul(Factors(shared, three.flatten(1).to(shared.dtype)), None)
    matrices = matrices.to(rows.dtype).view(classes, width, outputs)
    biases, by_degree = None if bias is None else bias.expand(classes, -1), Rows(perm, len(perm))
    return segment_matmul(Factors(rows, matrices, biases), ptr, by_degree, by_degree)
