"""Draws a layer, its options, a form of input and a PyTorch feature, and compares with PyG."""
