# NBFNet on GraIL's first inductive split of WN18RR, by the recipe of Zhu et al. (2021).
data:
  class_path: gnnlayers.train.KnowledgeGraphData
  init_args:
    name: WN18RR_v1
    test_name: WN18RR_v1_ind
    batch_size: 64
    both_directions: false
model:
  class_path: gnnlayers.train.LinkPrediction
  init_args:
    network:
      class_path: gnnlayers.models.NBFNet
      init_args:
        channels: 32
        num_layers: 6
        dependent: false
    optimizer:
      class_path: torch.optim.Adam
      init_args:
        lr: 0.005
    num_negatives: 32
    adversarial_temperature: 1.0
    hits_among: 50
trainer:
  max_epochs: 20
