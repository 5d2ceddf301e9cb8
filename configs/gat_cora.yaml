# Node classification on Cora's public split, after Velickovic et al. (ICLR 2018).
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
      class_path: gnnlayers.models.GAT
      init_args:
        hidden_channels: 64
        heads: 8
        dropout: 0.6
    optimizer:
      class_path: torch.optim.Adam
      init_args:
        lr: 0.005
        weight_decay: 0.0005
trainer:
  max_epochs: 1000
  callbacks:
    - class_path: lightning.pytorch.callbacks.EarlyStopping
      init_args:
        monitor: val_loss
        patience: 100
