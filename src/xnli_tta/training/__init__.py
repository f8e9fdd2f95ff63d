"""Fine-tuning: the LightningModule, its DataModule and its callbacks."""
