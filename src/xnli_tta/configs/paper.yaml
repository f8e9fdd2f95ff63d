# fit: mBERT on all of MNLI with the usual recipe. These are also the defaults.
model:
  name: google-bert/bert-base-multilingual-cased
  max_length: 128
data:
  train: mnli
  batch_size: 32
optimizer:
  lr: 5.0e-5
trainer:
  max_epochs: 2
