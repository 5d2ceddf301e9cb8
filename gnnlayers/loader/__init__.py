"""Mini-batches for PyG's loaders, with no pyg-lib or torch-sparse."""

from gnnlayers.loader.neighbor_sampler import NeighborSampler

__all__ = ["NeighborSampler"]
