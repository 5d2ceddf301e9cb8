# Whether a molecule inhibits HIV, on the scaffold split of OGB (Hu et al., NeurIPS 2020).
data:
  class_path: gnnlayers.train.GraphSetData
  init_args:
    dataset:
      class_path: gnnlayers.train.OGBMolecules
      init_args:
        name: ogbg-molhiv
    batch_size: 128
model:
  class_path: gnnlayers.train.MultilabelGraphClassification
  init_args:
    network:
      class_path: gnnlayers.models.GIN
      init_args:
        hidden_channels: 256
        num_layers: 5
        dropout: 0.5
        pooling: mean
    optimizer:
      class_path: torch.optim.AdamW
      init_args:
        lr: 0.001
        weight_decay: 0.05
        fused: true
    scheduler:
      class_path: gnnlayers.train.WarmupCosine
    scheduler_interval: step
trainer:
  max_epochs: 20
