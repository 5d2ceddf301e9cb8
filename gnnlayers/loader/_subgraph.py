"""Makes a sampler's output into a batch. It gives what PyG's `filter_data` and `filter_hetero_data`
give, with no launch for an edge type that has only its `edge_index`."""

import copy
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch_geometric.loader.utils import index_select
from torch_geometric.sampler import HeteroSamplerOutput

from gnnlayers.graph import CSR, offer
from gnnlayers.loader._sorted_graph import EdgeType, NodeType, edge_stores, node_stores

_CPU = torch.device("cpu")

# What says where the seeds are in a batch, by the type that is to hold it.
Labels = dict[NodeType | EdgeType, dict[str, Any]]


def _placed(value: Any, device: torch.device | None) -> Any:
    if device is None or not isinstance(value, Tensor) or value.device == device:
        return value
    return value.to(device, non_blocking=device.type == "cuda")


def _stacked(row: Tensor, col: Tensor) -> Tensor:
    """The kernel writes `col` right behind `row`, and then no copy is needed."""
    count = row.shape[0]
    is_behind = col.storage_offset() == row.storage_offset() + count and col.shape == row.shape
    is_dense = row.is_contiguous() and col.is_contiguous()
    if is_behind and is_dense and row.untyped_storage() is col.untyped_storage():
        return row.as_strided((2, count), (count, 1))
    return torch.stack([row, col])


class _Rows:
    """Selects some nodes' or edges' rows, wherever each attribute lies."""

    def __init__(self, index: Tensor, device: torch.device | None) -> None:
        self._given, self._device = index, device
        self._copies = {index.device: index}

    def index_on(self, device: torch.device) -> Tensor:
        if device not in self._copies:
            self._copies[device] = self._given.to(device)
        return self._copies[device]

    def of(self, value: Any, dim: int) -> Any:
        index = self.index_on(torch.device(getattr(value, "device", _CPU)))
        is_bound_for_gpu = self._device is not None and self._device.type == "cuda" and index.is_cpu
        is_plain = type(value) is Tensor and value.layout == torch.strided
        if is_bound_for_gpu and is_plain and not value.requires_grad:
            shape = [*value.shape]
            shape[dim] = len(index)
            pinned = torch.empty(shape, dtype=value.dtype, device=_CPU, pin_memory=True)
            rows = torch.index_select(value, dim, index, out=pinned)
        else:
            rows = index_select(value, index, dim)
        return _placed(rows, self._device)


def subgraph(data: Any, out: Any, labels: Labels, device: torch.device | None) -> Any:
    """With no `device`, an attribute stays on its own, and the ids are on the CPU, as in PyG."""
    batch, for_ids = copy.copy(data), device or _CPU

    def by_type(values: Any) -> dict[Any, Any]:
        return (values or {}) if isinstance(out, HeteroSamplerOutput) else {None: values}

    def select(store: Any, name: str, rows: _Rows) -> Any:
        return rows.of(store[name], data.__cat_dim__(name, store[name], store))

    nothing = torch.empty(0, dtype=torch.long, device=_CPU)
    nodes, rows, cols, edges = map(by_type, (out.node, out.row, out.col, out.edge))
    new_nodes, new_edges = node_stores(batch), edge_stores(batch)
    for key, store in node_stores(data).items():
        own, chosen = new_nodes[key]._mapping, _Rows(ids := nodes.get(key, nothing), device)
        for name in store:
            if name == "num_nodes":
                own[name] = len(ids)
            elif store.is_node_attr(name):
                own[name] = select(store, name, chosen)
        if "n_id" not in own:
            own["n_id"] = chosen.index_on(for_ids)

    for edge_type, store in edge_stores(data).items():
        own, ids = new_edges[edge_type]._mapping, edges.get(edge_type)
        chosen = _Rows(nothing if ids is None else ids, device)
        for name, value in store._mapping.items():
            if name == "edge_index":
                edge_index = _stacked(rows.get(edge_type, nothing), cols.get(edge_type, nothing))
                own[name] = _placed(edge_index, device or value.device)
            elif store.is_edge_attr(name) and ids is None:  # of a bidirectional, typed subgraph
                del own[name]
            elif store.is_edge_attr(name):
                own[name] = select(store, name, chosen)
        if ids is not None and "e_id" not in own:
            own["e_id"] = chosen.index_on(for_ids)

    for stores, name in (
        (new_nodes, "batch"),
        (new_nodes, "num_sampled_nodes"),
        (new_edges, "num_sampled_edges"),
    ):
        for key, value in by_type(getattr(out, name)).items():
            if value is None:
                stores[key]._mapping.pop(name, None)
            else:
                stores[key]._mapping[name] = _placed(value, for_ids)
    for label_type, values in labels.items():
        store = batch if label_type is None else batch[label_type]
        for name, value in values.items():
            store[name] = value  # None removes what the whole graph had
    if device is not None:  # for the labels, and the attributes of the whole graph
        for store in batch.stores:
            for name, value in store._mapping.items():
                store._mapping[name] = _placed(value, device)
    return batch


def _sorted_csr(row: Tensor, col: Tensor, nodes: int, sizes: dict[str, int]) -> CSR | None:
    if {*sizes.values()} != {nodes}:
        return None
    return CSR({"source": row.int(), "target": col.int()}, sizes, ordered=("target",))


def offer_csr(edge_index: Tensor, out: Any) -> None:
    """A plain sample's edges are in range and in their targets' order, so no layer need check."""
    if edge_index.device == out.row.device:
        offer(edge_index, partial(_sorted_csr, out.row, out.col, len(out.node)))
