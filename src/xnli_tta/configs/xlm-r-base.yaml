# fit: XLM-R base on MNLI.
model:
  name: FacebookAI/xlm-roberta-base
optimizer:
  lr: 2.0e-5
trainer:
  max_epochs: 3
