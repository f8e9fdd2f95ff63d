# fit: XLM-R large on MNLI. At mBERT's learning rate it tends to collapse to one class.
model:
  name: FacebookAI/xlm-roberta-large
data:
  batch_size: 128
optimizer:
  lr: 5.0e-6
trainer:
  max_epochs: 3
  accumulate_grad_batches: 4 # each step's 128 examples pass through memory 32 at a time
