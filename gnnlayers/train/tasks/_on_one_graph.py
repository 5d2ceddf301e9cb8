"""What the tasks on one graph share: fitting the data to the network, and the learned vectors."""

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
