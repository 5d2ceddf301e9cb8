"""Lightning tasks and data modules. Needs the `train` extra."""

from gnnlayers._moved import alias_modules as _alias_modules
from gnnlayers.train import _extra
from gnnlayers.train.data.edge_data import EdgeBatch, EdgeData
from gnnlayers.train.data.edge_list import EdgeListData
from gnnlayers.train.data.edge_table import EdgeTableData
from gnnlayers.train.data.graph_set import GraphBatch, GraphSetData
from gnnlayers.train.data.knowledge_graph import KnowledgeGraphData, QueryBatch
from gnnlayers.train.data.molecule_table import MoleculeTableData
from gnnlayers.train.data.node_data import NodeBatch, NodeData
from gnnlayers.train.readers.ogb import OGBMolecules
from gnnlayers.train.readers.options import EdgeTable, MoleculeTable, NodeTable, TripleTable
from gnnlayers.train.readers.triples import read_triples
from gnnlayers.train.schedule import WarmupCosine
from gnnlayers.train.tasks.edge_prediction import EdgePrediction
from gnnlayers.train.tasks.graph_prediction import (
    GraphClassification,
    GraphRegression,
    MultilabelGraphClassification,
)
from gnnlayers.train.tasks.link_prediction import LinkPrediction
from gnnlayers.train.tasks.node_classification import (
    MultilabelNodeClassification,
    NodeClassification,
    NodeRegression,
)
from gnnlayers.train.tasks.ranking import TripleSet, filtered_ranks, ranking_metrics

__all__ = [
    "EdgeBatch",
    "EdgeData",
    "EdgeListData",
    "EdgePrediction",
    "EdgeTable",
    "EdgeTableData",
    "GraphBatch",
    "GraphClassification",
    "GraphRegression",
    "GraphSetData",
    "KnowledgeGraphData",
    "LinkPrediction",
    "MoleculeTable",
    "MoleculeTableData",
    "MultilabelGraphClassification",
    "MultilabelNodeClassification",
    "NodeBatch",
    "NodeClassification",
    "NodeData",
    "NodeRegression",
    "NodeTable",
    "OGBMolecules",
    "QueryBatch",
    "TripleSet",
    "TripleTable",
    "WarmupCosine",
    "filtered_ranks",
    "ranking_metrics",
    "read_triples",
]

_alias_modules(__name__, "tasks", "data", "readers")
