# fit, after watson: a frozen encoder, over five folds. Choose the head with --model.head.
model:
  schedule: frozen
  head: bilstm
folds: 5
trainer:
  max_epochs: 5
