# Node classification on Cora's public split, in mini-batches of sampled neighborhoods.
data:
  class_path: gnnlayers.train.NodeData
  init_args:
    dataset:
      class_path: torch_geometric.datasets.Planetoid
      init_args:
        name: Cora
    num_neighbors: [15, 10]
    batch_size: 128
model:
  class_path: gnnlayers.train.NodeClassification
  init_args:
    network:
      class_path: gnnlayers.models.GraphSAGE
      init_args:
        hidden_channels: 64
        dropout: 0.5
    optimizer:
      class_path: torch.optim.Adam
      init_args:
        lr: 0.01
        weight_decay: 0.0005
trainer:
  max_epochs: 20
