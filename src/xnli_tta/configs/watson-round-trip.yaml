# fit, after watson: frozen XLM-R base, with each training row also sent through a random language and back.
model:
  name: FacebookAI/xlm-roberta-base
  head: bilstm
  schedule: frozen
augment:
  round_trips: 1
trainer:
  max_epochs: 10
