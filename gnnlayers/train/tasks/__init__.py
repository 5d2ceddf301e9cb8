"""A loss and metrics around a model."""
