"""What `NeighborLoader` and `LinkNeighborLoader` share."""

from collections.abc import Iterator
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.utils.data import DataLoader, DistributedSampler, get_worker_info

from gnnlayers._backend import modes
from gnnlayers.loader._epoch import Epoch, as_device, moved
from gnnlayers.loader._sampler import Options, Sampler
from gnnlayers.loader._sorted_graph import SortedGraph, edge_stores
from gnnlayers.loader._subgraph import Labels, Subgraph

_CPU = torch.device("cpu")


class _Share(DistributedSampler[int]):
    """One process's seeds. Each epoch has another order, with no call of `set_epoch`."""

    def __iter__(self) -> Iterator[int]:
        indices = super().__iter__()
        self.epoch += 1
        return indices


def _device_of(data: Any) -> torch.device:
    found = [store.edge_index for store in edge_stores(data).values() if "edge_index" in store]
    return found[0].device if found and isinstance(found[0], Tensor) else _CPU


class SampledLoader(DataLoader[Any]):
    """Comes before PyG's loader among the bases."""

    data: Any
    subgraph_type: str
    transform: Any
    transform_sampler_output: Any

    def _make_sampler(
        self,
        data: Any,
        num_neighbors: Any,
        options: Options,
        shared: Any,
        device: Any,
        kwargs: dict[str, Any],
    ) -> Sampler:
        if (device := as_device(device)) is not None and device.type != "cpu":
            device = torch.empty(0, device=device).device  # with its index
        # Lightning makes a loader anew from the attributes that are named as its arguments are.
        vars(self).update(options._asdict(), num_neighbors=num_neighbors)
        self.device: torch.device | None = device

        has_workers = kwargs.get("num_workers", 0) > 0
        where = _CPU if has_workers else device or _device_of(data)
        if device not in (None, _CPU) and not has_workers:
            kwargs["pin_memory"] = False  # the batches never lie on the host
        if shared is None:
            build = partial(SortedGraph, data, options.time_attr, options.weight_attr, where)
            return Sampler(modes.outside_inference(build), num_neighbors, options)
        if not isinstance(shared, Sampler):
            raise TypeError(
                "neighbor_sampler must be the node_sampler or the link_sampler of another of "
                f"gnnlayers' loaders, got {type(shared).__name__}"
            )
        if (shared.options, shared.graph.device) != (options, where):
            raise ValueError(
                f"neighbor_sampler has {shared.options} on {shared.graph.device}, "
                f"but this loader has {options} on {where}"
            )
        if not shared.graph.fits(data):
            raise ValueError("neighbor_sampler was made for other data")
        return Sampler(shared.graph, num_neighbors, options)

    def _divide(self, seeds: int, distributed: bool, kwargs: dict[str, Any]) -> None:
        if kwargs.get("batch_size", 1) is None:
            raise ValueError("batch_size must be a number of seeds, got None")
        self.distributed = distributed
        if not distributed:
            return
        if kwargs.get("sampler") is not None or kwargs.get("batch_sampler") is not None:
            raise ValueError("distributed cannot go with sampler or batch_sampler")
        if not modes.is_distributed():
            raise ValueError("distributed needs a process group: call init_process_group first")
        indices: Any = range(seeds)
        kwargs["sampler"] = _Share(indices, shuffle=bool(kwargs.pop("shuffle", False)))

    def _labels(self, metadata: Any) -> Labels:
        raise NotImplementedError

    def filter_fn(self, out: Any) -> Any:
        if self.transform_sampler_output:
            out = self.transform_sampler_output(out)
        device = self.device if get_worker_info() is None else None
        as_drawn = self.subgraph_type == "directional" and not self.transform_sampler_output
        batch = Subgraph(self.data, out, self._labels(out.metadata), device, as_drawn).batch()
        return batch if self.transform is None else self.transform(batch)

    def __iter__(self) -> Any:
        batches: Iterator[Any] = super().__iter__()
        if self.num_workers > 0:
            batches = map(partial(moved, device=self.device), batches)
        return Epoch(batches, self)
