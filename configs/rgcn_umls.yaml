# Link prediction on the bundled UMLS graph. The settings were chosen by validation MRR.
data:
  class_path: gnnlayers.train.KnowledgeGraphData
  init_args:
    name: UMLS
    batch_size: 512
model:
  class_path: gnnlayers.train.LinkPrediction
  init_args:
    network:
      class_path: gnnlayers.models.RGCNDistMult
      init_args:
        channels: 64
        num_layers: 2
        dropout: 0.2
    optimizer:
      class_path: torch.optim.Adam
      init_args:
        lr: 0.01
trainer:
  max_epochs: 30
