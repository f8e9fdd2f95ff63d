# fit: mBERT on XNLI's released translation of MNLI into one language. Choose it with --data.languages.
data:
  train: xnli:train
  languages: de
