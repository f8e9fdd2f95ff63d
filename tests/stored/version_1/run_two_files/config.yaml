checkpoint: stock
checkpoint_labels: null
data:
  languages: null
  language: null
  limit: null
  labels: null
  columns: null
  encoding: null
  archives: https://dl.fbaipublicfiles.com/XNLI/
  test: test.csv
  validation: validation.csv
views: null
translations: first.csv,second.csv
translator: null
mt:
  routes: null
  beams: 4
  memory_gb: 4.0
max_length: null
trainer:
  accelerator: cpu
  precision: 32-true
wandb:
  project: null
  name: null
  group: null
  examples: 0
seed: 0
out: run_two_files
overwrite: false
experts: null
aggregator: null
adaptive: false
tolerance: null
translation_cost: 2.0
int8: true
download_only: false
