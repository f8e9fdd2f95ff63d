# fit, after watson: XLM-R large over five folds, on ids alone, with the head first and then everything.
model:
  name: FacebookAI/xlm-roberta-large
  head: bilstm
  schedule: head-first
  token_types: false
  gradient_checkpointing: true
optimizer:
  lr: 1.0e-5
folds: 5
trainer:
  max_epochs: 3
