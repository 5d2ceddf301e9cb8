"""Lightning tasks and data modules. Needs the `train` extra."""

from gnnlayers._moved import alias_modules as _alias_modules
from gnnlayers.train import _extra
from gnnlayers.train.data.edge_list import EdgeListData
from gnnlayers.train.data.knowledge_graph import KnowledgeGraphData, QueryBatch
from gnnlayers.train.data.node_data import NodeBatch, NodeData
from gnnlayers.train.readers.triples import read_triples
from gnnlayers.train.tasks.link_prediction import LinkPrediction
from gnnlayers.train.tasks.node_classification import NodeClassification
from gnnlayers.train.tasks.ranking import TripleSet, filtered_ranks, ranking_metrics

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

_alias_modules(__name__, "tasks", "data", "readers")
