# NBFNet on GraIL's first inductive split of FB15k-237, by the recipe of Zhu et al. (2021).
# Unlike on FB15k-237, parallel edges stay: here a quarter of the validation triples have one.
data:
  class_path: gnnlayers.train.KnowledgeGraphData
  init_args:
    name: fb237_v1
    test_name: fb237_v1_ind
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
        dependent: true
    optimizer:
      class_path: torch.optim.Adam
      init_args:
        lr: 0.005
    num_negatives: 32
    adversarial_temperature: 0.5
    hits_among: 50
trainer:
  max_epochs: 20
