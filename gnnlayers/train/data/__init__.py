"""Data modules: a graph on the device, its splits and its batches."""
