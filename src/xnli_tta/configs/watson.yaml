# fit: mBERT fine-tuned on Kaggle's "Contradictory, My Dear Watson". Give its train.csv as --data.train.
# The other watson configs go after this one.
model:
  max_length: 80
data:
  labels: entailment,neutral,contradiction
optimizer:
  metric: accuracy
trainer:
  max_epochs: 2
