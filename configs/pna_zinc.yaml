# PNA (Corso et al., NeurIPS 2020) on ZINC's 12,000 molecules, within 500,000 parameters.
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
      class_path: gnnlayers.models.PNA
      init_args:
        hidden_channels: 64
        num_layers: 7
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
  max_epochs: 100
