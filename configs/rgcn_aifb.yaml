# Entity classification on AIFB, by the recipe of Schlichtkrull et al. (ESWC 2018).
data:
  class_path: gnnlayers.train.NodeData
  init_args:
    dataset:
      class_path: torch_geometric.datasets.Entities
      init_args:
        name: AIFB
model:
  class_path: gnnlayers.train.NodeClassification
  init_args:
    network:
      class_path: gnnlayers.models.RGCN
      init_args:
        hidden_channels: 16
        num_layers: 2
    optimizer:
      class_path: torch.optim.Adam
      init_args:
        lr: 0.01
trainer:
  max_epochs: 50
