"""Mini-batches of graphs and of neighborhoods, with no pyg-lib or torch-sparse."""

from gnnlayers.loader.data_loader import DataLoader
from gnnlayers.loader.link_neighbor_loader import LinkNeighborLoader
from gnnlayers.loader.neighbor_loader import NeighborLoader
from gnnlayers.loader.neighbor_sampler import NeighborSampler

__all__ = ["DataLoader", "LinkNeighborLoader", "NeighborLoader", "NeighborSampler"]
