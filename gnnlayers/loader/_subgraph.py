"""Makes a sampler's output into the batch that PyG's `filter_data` or `filter_hetero_data` would.

A GPU samples in less time than those take for a few dozen edge types. Here an edge type that has
only its `edge_index` costs no launch and few calls.
"""

import copy
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.utils.data import get_worker_info
from torch_geometric.loader.utils import index_select
from torch_geometric.sampler import HeteroSamplerOutput

from gnnlayers.graph import CSR, offer, select_on_host
from gnnlayers.loader._sorted_graph import EdgeType, NodeType, edge_stores, node_stores

_CPU = torch.device("cpu")

# What says where the seeds are in a batch, by the type that is to hold it. None removes a name.
Labels = dict[NodeType | EdgeType, dict[str, Any]]


def _placed(value: Any, device: torch.device | None) -> Any:
    if device is None or not isinstance(value, Tensor) or value.device == device:
        return value
    return value.to(device, non_blocking=device.type == "cuda")


def _sorted_csr(row: Tensor, col: Tensor, nodes: int, sizes: dict[str, int]) -> CSR | None:
    if {*sizes.values()} != {nodes}:
        return None
    return CSR({"source": row.int(), "target": col.int()}, sizes, ordered=("target",))


class Subgraph:
    """With no `device`, an attribute stays on its own and the ids are on the CPU, as in PyG.

    `as_drawn` says that the output is still the `Sampled` that the sampler has made.
    """

    def __init__(
        self, data: Any, out: Any, labels: Labels, device: torch.device | None, as_drawn: bool
    ) -> None:
        self._data, self._out, self._labels = data, out, labels
        self._device, self._as_drawn = device, as_drawn
        self._is_typed = isinstance(out, HeteroSamplerOutput)
        self._nothing = torch.empty(0, dtype=torch.long, device=_CPU)
        self._copies: dict[tuple[int, torch.device], Tensor] = {}

    def batch(self) -> Any:
        data, batch = self._data, copy.copy(self._data)
        nodes, edges = node_stores(batch), edge_stores(batch)
        self._select_nodes(nodes)
        self._select_edges(edges)
        whole = batch.stores[0]._mapping
        for name, value in data.stores[0].items():
            if whole.get(name) is value and name not in self._labels.get(None, ()):
                whole[name] = _placed(value, self._device)

        trees = self._by_type(self._out.batch).items()
        _assign(nodes, "batch", {key: _placed(own, self._device or _CPU) for key, own in trees})
        _assign(nodes, "num_sampled_nodes", self._by_type(self._out.num_sampled_nodes))
        _assign(edges, "num_sampled_edges", self._by_type(self._out.num_sampled_edges))
        for key, values in self._labels.items():
            store = batch if key is None else batch[key]
            for name, value in values.items():
                store[name] = _placed(value, self._device)
        return batch

    def _by_type(self, values: Any) -> dict[Any, Any]:
        return (values or {}) if self._is_typed else {None: values}

    def _select_nodes(self, new: dict[NodeType, Any]) -> None:
        nodes = self._by_type(self._out.node)
        for key, store in node_stores(self._data).items():
            own, ids = new[key]._mapping, nodes.get(key, self._nothing)
            for name in store:
                if name == "num_nodes":
                    own[name] = len(ids)
                elif store.is_node_attr(name):
                    own[name] = self._rows(store, name, ids)
                elif self._is_typed:
                    own[name] = _placed(own[name], self._device)
            if "n_id" not in own:
                own["n_id"] = self._index_on(ids, self._device or _CPU)

    def _select_edges(self, new: dict[EdgeType, Any]) -> None:
        out, device = self._out, self._device
        rows, cols, edges = map(self._by_type, (out.row, out.col, out.edge))
        for key, store in edge_stores(self._data).items():
            own, ids = new[key]._mapping, edges.get(key, self._nothing)
            for name, value in store._mapping.items():
                if name == "edge_index":
                    ends = rows.get(key, self._nothing), cols.get(key, self._nothing)
                    own[name] = self._edge_index(*ends, device or value.device)
                elif not store.is_edge_attr(name):
                    if self._is_typed and name not in self._labels.get(key, ()):
                        own[name] = _placed(value, device)
                elif ids is None:  # as in a typed, bidirectional subgraph
                    del own[name]
                else:
                    own[name] = self._rows(store, name, ids)
            if ids is not None and "e_id" not in own:
                own["e_id"] = self._index_on(ids, device or _CPU)

    def _edge_index(self, row: Tensor, col: Tensor, device: torch.device) -> Tensor:
        if not self._as_drawn or row.device != device:
            return _placed(torch.stack([row, col]), device)
        count = row.shape[0]
        edge_index = row.as_strided((2, count), (count, 1))  # `col` lies right behind `row`
        if not self._is_typed:  # in range and in their targets' order, so no layer need check
            offer(edge_index, partial(_sorted_csr, row, col, len(self._out.node)))
        return edge_index

    def _index_on(self, index: Tensor, device: torch.device) -> Tensor:
        if index.device == device:
            return index
        if (key := (id(index), device)) not in self._copies:
            self._copies[key] = index.to(device)
        return self._copies[key]

    def _rows(self, store: Any, name: str, ids: Tensor) -> Any:
        value = store[name]
        dim = self._data.__cat_dim__(name, value, store)
        index = self._index_on(ids, torch.device(getattr(value, "device", _CPU)))
        is_plain = (
            type(value) is Tensor and value.layout == torch.strided and not value.is_quantized
        )
        # In a worker, PyG's function writes straight into shared memory.
        if is_plain and value.is_cpu and not value.requires_grad and get_worker_info() is None:
            pin = self._device is not None and self._device.type == "cuda"
            return _placed(select_on_host(value, dim, index, pin), self._device)
        return _placed(index_select(value, index, dim), self._device)


def _assign(stores: dict[Any, Any], name: str, values: dict[Any, Any]) -> None:
    for key, value in values.items():
        if value is None:
            stores[key]._mapping.pop(name, None)
        else:
            stores[key]._mapping[name] = value
