# Node classification on Cora's public split, after Kipf and Welling (ICLR 2017).
data:
  class_path: gnnlayers.train.NodeData
  init_args:
    dataset:
      class_path: torch_geometric.datasets.Planetoid
      init_args:
        name: Cora
        transform:
          class_path: torch_geometric.transforms.NormalizeFeatures
model:
  class_path: gnnlayers.train.NodeClassification
  init_args:
    network:
      class_path: gnnlayers.models.GCN
      init_args:
        hidden_channels: 16
        num_layers: 2
        dropout: 0.5
    optimizer:
      class_path: torch.optim.Adam
      init_args:
        lr: 0.01
        weight_decay: 0.0005
trainer:
  max_epochs: 200
