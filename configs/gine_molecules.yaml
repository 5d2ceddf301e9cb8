# Predicts a number for each molecule of your own table. Give its file as --data.name.
data:
  class_path: gnnlayers.train.MoleculeTableData
  init_args:
    batch_size: 32
model:
  class_path: gnnlayers.train.GraphRegression
  init_args:
    network:
      class_path: gnnlayers.models.GINE
      init_args:
        hidden_channels: 64
        num_layers: 3
    optimizer:
      class_path: torch.optim.AdamW
      init_args:
        lr: 0.002
    scheduler:
      class_path: gnnlayers.train.WarmupCosine
    scheduler_interval: step
trainer:
  max_epochs: 60
