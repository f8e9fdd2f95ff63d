# fit: mBERT on MNLI and XNLI's released translations of it into the other 14 languages: 5.9 million rows.
data:
  train: xnli:train
  languages: ar,bg,de,el,en,es,fr,hi,ru,sw,th,tr,ur,vi,zh
trainer:
  max_epochs: 1
