# Classifies DBLP's authors, on the split of Fu et al. (WWW 2020).
data:
  class_path: gnnlayers.train.NodeData
  init_args:
    dataset:
      class_path: torch_geometric.datasets.DBLP
    folder: DBLP
    id_channels: 64  # conferences have no features
model:
  class_path: gnnlayers.train.NodeClassification
  init_args:
    network:
      class_path: gnnlayers.models.HGT
      init_args:
        hidden_channels: 64
        num_layers: 3
        heads: 4
        dropout: 0.5
        norm: true
    optimizer:
      class_path: torch.optim.Adam
      init_args:
        lr: 0.005
trainer:
  max_epochs: 100
