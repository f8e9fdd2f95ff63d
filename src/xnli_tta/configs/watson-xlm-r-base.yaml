# fit, after watson: XLM-R base, fine-tuned.
model:
  name: FacebookAI/xlm-roberta-base
optimizer:
  lr: 2.0e-5
