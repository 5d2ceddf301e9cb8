"""Drop-in layers: each subclasses PyG's under the same name, and keeps its state dict."""

from gnnlayers.nn.hetero_dict_linear import HeteroDictLinear
from gnnlayers.nn.hetero_linear import HeteroLinear
from gnnlayers.nn.rgcn_conv import FastRGCNConv, RGCNConv

__all__ = ["FastRGCNConv", "HeteroDictLinear", "HeteroLinear", "RGCNConv"]
