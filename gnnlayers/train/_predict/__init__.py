"""`gnnlayers predict`: a checkpoint's answers, under the user's own names."""

from gnnlayers.train._predict.command import predict

__all__ = ["predict"]
