# Classifies the nodes of your own graph. Give its folder as --data.name.
data:
  class_path: gnnlayers.train.EdgeListData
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
  max_epochs: 100
