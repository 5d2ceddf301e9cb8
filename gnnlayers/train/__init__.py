"""Lightning tasks and data modules. Needs the `train` extra."""

from gnnlayers._moved import alias_modules as _alias_modules
from gnnlayers.train import _extra
from gnnlayers.train.data.edge_list import EdgeListData
from gnnlayers.train.data.graph_set import GraphBatch, GraphSetData
from gnnlayers.train.data.knowledge_graph import KnowledgeGraphData, QueryBatch
from gnnlayers.train.data.node_data import NodeBatch, NodeData
from gnnlayers.train.readers.ogb import OGBMolecules
from gnnlayers.train.readers.triples import read_triples
from gnnlayers.train.schedule import WarmupCosine
from gnnlayers.train.tasks.graph_prediction import (
    GraphClassification,
    GraphRegression,
    MultilabelGraphClassification,
)
from gnnlayers.train.tasks.link_prediction import LinkPrediction
from gnnlayers.train.tasks.node_classification import NodeClassification
from gnnlayers.train.tasks.ranking import TripleSet, filtered_ranks, ranking_metrics

__all__ = [
    "EdgeListData",
    "GraphBatch",
    "GraphClassification",
    "GraphRegression",
    "GraphSetData",
    "KnowledgeGraphData",
    "LinkPrediction",
    "MultilabelGraphClassification",
    "NodeBatch",
    "NodeClassification",
    "NodeData",
    "OGBMolecules",
    "QueryBatch",
    "TripleSet",
    "WarmupCosine",
    "filtered_ranks",
    "ranking_metrics",
    "read_triples",
]

_alias_modules(__name__, "tasks", "data", "readers")
