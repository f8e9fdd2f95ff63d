"""Trainer set-up, signals, progress, W&B and run directories."""
