# fit: mBERT on a CPU. It trades a few points of accuracy for time: an eighth of MNLI, seen once.
model:
  freeze_embeddings: true
  dropout: 0.0
data:
  limit: 48000
trainer:
  accelerator: cpu
  max_epochs: 1
