# ULTRA with the weights of Galkin et al. (ICLR 2024), on any knowledge graph: give --data.name.
# `test` and `predict` need no training. `fit` fine-tunes, by the authors' recipe.
data:
  class_path: gnnlayers.train.KnowledgeGraphData
  init_args:
    batch_size: 16
    both_directions: false
model:
  class_path: gnnlayers.train.LinkPrediction
  init_args:
    network:
      class_path: gnnlayers.models.ULTRA
      init_args:
        weights: ultra_4g
    optimizer:
      class_path: torch.optim.AdamW
      init_args:
        lr: 0.0005
    num_negatives: 256
    adversarial_temperature: 1
trainer:
  max_epochs: 3
