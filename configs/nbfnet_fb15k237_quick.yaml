# NBFNet on FB15k-237, by the recipe of Zhu et al. (2021) with a larger batch and a schedule.
data:
  class_path: gnnlayers.train.KnowledgeGraphData
  init_args:
    name: FB15k-237
    batch_size: 128
    hide_parallel: true
    both_directions: false
model:
  class_path: gnnlayers.train.LinkPrediction
  init_args:
    network:
      class_path: gnnlayers.models.NBFNet
      init_args:
        channels: 32
        num_layers: 6
        dependent: true
    optimizer:
      class_path: torch.optim.Adam
      init_args:
        lr: 0.005
        fused: true
    scheduler:
      class_path: gnnlayers.train.WarmupCosine
    scheduler_interval: step
    num_negatives: 32
    adversarial_temperature: 0.5
trainer:
  max_epochs: 5
