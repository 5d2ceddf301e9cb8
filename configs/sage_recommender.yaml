# Predicts the missing edges of your own table, such as ratings. Give its file as --data.name.
data:
  class_path: gnnlayers.train.EdgeTableData
model:
  class_path: gnnlayers.train.EdgePrediction
  init_args:
    network:
      class_path: gnnlayers.models.GraphSAGE
      init_args:
        hidden_channels: 64
        out_channels: 32
        dropout: 0.2
    optimizer:
      class_path: torch.optim.Adam
      init_args:
        lr: 0.01
trainer:
  max_epochs: 100
early_stopping:
  patience: 20
