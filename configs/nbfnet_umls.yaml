# NBFNet on the bundled UMLS graph, whose paths are short. It trains on a CPU.
data:
  class_path: gnnlayers.train.KnowledgeGraphData
  init_args:
    name: UMLS
    batch_size: 64
    both_directions: false
model:
  class_path: gnnlayers.train.LinkPrediction
  init_args:
    network:
      class_path: gnnlayers.models.NBFNet
      init_args:
        channels: 32
        num_layers: 3
        dependent: true
    optimizer:
      class_path: torch.optim.Adam
      init_args:
        lr: 0.005
    num_negatives: 32
    adversarial_temperature: 0.5
trainer:
  max_epochs: 5
