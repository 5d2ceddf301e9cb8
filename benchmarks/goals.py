"""What tuning aims at: times on an H100, or speed-ups over a peer in the same run."""

from typing import Any

NEAR = 1.15  # a case this close counts as at its goal

_H100_MS = {
    "segment_matmul small 32 float32": 0.16,
    "segment_matmul few 128 float32": 3.0,
    "segment_matmul few 128 TF32": 1.8,
    "segment_matmul skewed 32 float32": 0.5,
    "segment_matmul skewed 128 float32": 3.0,
    "segment_matmul skewed 128 TF32": 1.8,
    "segment_matmul many 64 float32": 0.4,
    "segment_matmul skewed 128 bfloat16 forward": 0.37,
    "segment_matmul skewed 32 bfloat16 forward": 0.10,
    "build_csr arxiv": 0.2,
    "build_csr reddit": 6,
    "sparse_matmul arxiv 32 forward": 0.055,
    "sparse_matmul arxiv 128 forward": 0.17,
    "sparse_matmul reddit 32 forward": 1.9,
    "sparse_matmul reddit 128 forward": 6.5,
    "sparse_matmul products 32 forward": 5.3,
    "sparse_matmul products 128 forward": 20,
    "masked_matmul arxiv 128 forward": 0.22,
    "masked_matmul reddit 128 forward": 9,
    "gspmm max arxiv 128": 0.55,
    "edge_softmax arxiv 8": 0.35,
    "sampled_mul arxiv 128": 1.9,
    "rspmm fb15k237 64 x 32": 1.6,
    "rspmm wn18rr 64 x 32": 1.0,
    "rspmm yago310 8 x 32": 0.8,
    "dot_attention arxiv 4 x 32": 1.5,
    "dot_attention reddit 4 x 32": 60,
    "dot_attention products 4 x 32": 120,
    "gatv2_attention arxiv 4 x 32": 1.3,
    "gatv2_attention reddit 4 x 32": 45,
    "gatv2_attention products 4 x 32": 90,
    "HeteroLinear skewed 128": 4,
    "RGCNConv fb15k237 128": 1.2,
    "RGCNConv wn18rr 128": 0.7,
    "RGCNConv am 32": 5,
    "RGCNConv mag 128": 30,
    "RGCNConv fb15k237 128, 30 bases": 1.3,
    "RGCNConv fb15k237 128, 4 blocks": 1.0,
    "GCNConv arxiv 128": 0.9,
    "SAGEConv arxiv 128": 1.3,
    "SAGEConv reddit 128": 15,
    "SAGEConv products 128": 52,
    "SAGEConv minibatch 128": 2.0,
    "GATConv cora 8 x 16": 0.45,
    "GATConv arxiv 8 x 16": 1.4,
    "GATConv minibatch 8 x 16": 2.0,
    "GATConv reddit 8 x 16": 30,
    "GATConv products 8 x 16": 80,
    "GATv2Conv arxiv 4 x 32": 2.2,
    "TransformerConv arxiv 4 x 32": 3.2,
    "HGTConv wn18rr 4 x 32": 3,
    "GeneralizedRelationalConv PNA fb15k237 64 x 32": 8,
    "GeneralizedRelationalConv PNA wn18rr 64 x 32": 10,
    "GeneralizedRelationalConv PNA yago310 8 x 32": 6,
    "GeneralizedRelationalConv sum fb15k237 64 x 32": 3.5,
    "GraphConv arxiv 128, accelerated": 1.1,
    "APPNP arxiv 128, accelerated": 4.5,
    "CompGCN arxiv 128, accelerated": 1.3,
    "BondGCN arxiv 128, accelerated": 2.0,
    "ResGatedGraphConv arxiv 128, accelerated": 2.6,
    "FiLMConv arxiv 128, accelerated": 3.2,
    "CGConv arxiv 128, accelerated": 3.0,
    "CosineAttention arxiv 128, accelerated": 3.2,
    "GENConv arxiv 128, accelerated": 4,
    "PNAConv arxiv 128, accelerated": 7,
    "GatedGCN arxiv 128, accelerated": 8,
    "EdgeConv arxiv 128, accelerated": 6,
    "EGNN arxiv 128, accelerated": 11,
    "MeshBlock arxiv 128, accelerated": 15,
    "GINE 32, a batch": 0.6,
    "GINE 128, a batch": 0.75,
    "GINE 1024, a batch": 1.8,
    "VirtualNode 128, a batch": 1.0,
    "Gated 128, a batch": 1.4,
    "NeighborLoader products 1024 seeds": 1.2,
}

_H100_SPEED_UPS = {
    "DenseReadout 128, a batch": ("PyG", 1.5),
    "GAT on cora, a batch": ("PyG", 15),
    "HeteroConv of SAGE, small schema, accelerated": ("PyG", 3.5),
    "HeteroConv of SAGE, medium schema, accelerated": ("PyG", 10),
    "HeteroConv of SAGE, large schema, accelerated": ("PyG", 20),
    "HeteroConv of GAT, small schema, accelerated": ("PyG", 6),
    "HeteroConv of GAT, medium schema, accelerated": ("PyG", 13),
    "HeteroConv of GAT, large schema, accelerated": ("PyG", 25),
}

_CPU_SPEED_UPS = {
    "segment_matmul small 32 float32": ("torch.mm loop", 3),
    "segment_matmul many 64 float32": ("torch.mm loop", 2.5),
    "sparse_matmul arxiv 128 forward": ("torch CSR", 2),
    "rspmm fb15k237 8 x 32": ("torch", 8),
    "RGCNConv wn18rr 128": ("PyG", 10),
    "RGCNConv fb15k237 128": ("PyG", 30),
    "SAGEConv arxiv 128": ("PyG", 3.5),
    "GATConv arxiv 8 x 16": ("PyG", 10),
    "GINE 128, a batch": ("PyG", 1.6),
    "The loader alone 128, a batch": ("PyG", 30),
}


def goal_ms(case: dict[str, Any], kind: str, device_name: str) -> float | None:
    """Of a measured case; None if it has no goal on this device, or its peer did not run."""
    if kind == "cuda" and "H100" not in device_name:
        return None
    if kind == "cuda" and case["case"] in _H100_MS:
        return _H100_MS[case["case"]]
    speed_ups = _H100_SPEED_UPS if kind == "cuda" else _CPU_SPEED_UPS
    peer, speed_up = speed_ups.get(case["case"], ("", 1))
    theirs = case["results"].get(peer, {}).get("ms")
    return None if theirs is None else theirs / speed_up
