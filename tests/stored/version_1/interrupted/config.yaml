model:
  name: initial
  max_length: null
  head: cls
  batch_norm: false
  schedule: full
  token_types: true
  gradient_checkpointing: false
  dropout: 0.0
  freeze_embeddings: false
data:
  languages: null
  language: null
  limit: null
  labels: null
  columns: null
  encoding: null
  archives: https://dl.fbaipublicfiles.com/XNLI/
  train: train.csv
  validation: null
  held_out: null
  weights: null
  match: null
  class_weights: true
  batch_size: 16
optimizer:
  lr: 0.01
  weight_decay: 0.01
  warmup: 0.06
  patience: 3
  metric: null
  head_lr: 0.001
  head_epochs: 1
trainer:
  max_epochs: 3
  accelerator: cpu
  precision: 32-true
wandb:
  project: null
  name: null
  group: null
seed: 0
folds: null
augment:
  into: null
  round_trips: 0
  pivots: null
  mode: add
translator: marian
mt:
  routes: null
  beams: 4
  memory_gb: 4.0
out: interrupted
