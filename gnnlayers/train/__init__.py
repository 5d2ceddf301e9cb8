"""Lightning tasks and data modules. Needs the `train` extra."""

from gnnlayers.train import _extra  # noqa: F401  (first, to name what is missing)
from gnnlayers.train.edge_list import EdgeListData
from gnnlayers.train.knowledge_graph import KnowledgeGraphData, QueryBatch
from gnnlayers.train.link_prediction import LinkPrediction
from gnnlayers.train.node_classification import NodeClassification
from gnnlayers.train.node_data import NodeBatch, NodeData
from gnnlayers.train.ranking import TripleSet, filtered_ranks, ranking_metrics
from gnnlayers.train.triples import read_triples

__all__ = [
    "EdgeListData",
    "KnowledgeGraphData",
    "LinkPrediction",
    "NodeBatch",
    "NodeClassification",
    "NodeData",
    "QueryBatch",
    "TripleSet",
    "filtered_ranks",
    "ranking_metrics",
    "read_triples",
]
