# Regression on ZINC's 12,000 molecules, within the 500,000 parameters of Dwivedi et al. (JMLR 2023).
data:
  class_path: gnnlayers.train.GraphSetData
  init_args:
    dataset:
      class_path: torch_geometric.datasets.ZINC
      init_args:
        subset: true
    folder: ZINC
    batch_size: 128
model:
  class_path: gnnlayers.train.GraphRegression
  init_args:
    network:
      class_path: gnnlayers.models.GINE
      init_args:
        hidden_channels: 128
        num_layers: 8
    optimizer:
      class_path: torch.optim.AdamW
      init_args:
        lr: 0.002
        weight_decay: 0.05
        fused: true
    scheduler:
      class_path: gnnlayers.train.WarmupCosine
    scheduler_interval: step
trainer:
  max_epochs: 60
