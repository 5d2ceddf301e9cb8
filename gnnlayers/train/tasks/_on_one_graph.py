"""What the tasks on one graph share: calling the network, with the nodes' learned vectors."""

from typing import Any

from gnnlayers.train._networks import NodeIds
from gnnlayers.train.data._one_graph import OneGraphData
from gnnlayers.train.tasks._base import Task


class OneGraphTask(Task):
    """Its `ids` are the nodes' learned vectors, where the data has any."""

    def _meet(self, data: Any) -> None:
        super()._meet(data)
        if isinstance(data, OneGraphData):
            data._serve(self.network)
            self._make_ids(data._whole.num_ids, data._whole.id_channels)

    def on_load_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        super().on_load_checkpoint(checkpoint)
        if (weight := checkpoint["state_dict"].get("ids.weight")) is not None:
            self._make_ids(*weight.shape)

    def _make_ids(self, count: int, channels: int) -> None:
        ids = getattr(self, "ids", None)
        if channels and (ids is None or ids.weight.shape != (count, channels)):
            self.ids = NodeIds(count, channels).to(self.device).type(self.dtype)

    def _features(self, x: Any) -> Any:
        """What the network takes for a batch's `x`."""
        ids = getattr(self, "ids", None)
        return ids.joined_to(x) if isinstance(ids, NodeIds) else x
