# fit or tta-test on every GPU of one machine. It sets no recipe, so it combines with any other config.
trainer:
  accelerator: gpu
  devices: -1
  strategy: ddp
