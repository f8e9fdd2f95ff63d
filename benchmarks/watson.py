"""Reproduce the Watson table: frozen mBERT with each head, and mBERT and XLM-R base fine-tuned for one epoch.

    python benchmarks/watson.py DATA OUT

DATA contains watson/train.csv. All metrics are on held-out rows of that file. Rerun to resume after an interruption.
"""

import json
import subprocess
import sys
from pathlib import Path

import pandas as pd

FROZEN_ROW_COUNT = 4000
HEADS = ("cls", "mean", "bilstm", "cnn")


def run_fit(train_path, output_directory, *flags):
    command = [sys.executable, "-m", "xnli_tta", "fit", "--config", "watson", "--data.train", train_path]
    subprocess.run([*command, "--out", output_directory, *flags], check=True)
    return json.loads((output_directory / "metrics.json").read_text())


def main():
    data_directory, output_directory = map(Path, sys.argv[1:])
    train_path = data_directory / "watson/train.csv"
    subset_path = output_directory / "subset.csv"
    output_directory.mkdir(parents=True, exist_ok=True)
    pd.read_csv(train_path, dtype=str, keep_default_na=False).head(FROZEN_ROW_COUNT).to_csv(subset_path, index=False)
    lines = []
    for head in HEADS:
        metrics = run_fit(
            subset_path, output_directory / f"frozen-{head}", "--config", "watson-frozen", "--model.head", head
        )
        accuracy = metrics["accuracy"]
        lines.append(f"mBERT frozen, {head}: {100 * accuracy['mean']:.1f} ± {100 * accuracy['sd']:.1f} over 5 folds")
    # One epoch has one validation, so no checkpoint is selected on the held-out rows.
    for name, flags in {"mBERT": [], "XLM-R": ["--config", "watson-xlm-r-base"]}.items():
        metrics = run_fit(
            train_path, output_directory / name, *flags, "--trainer.max_epochs", "1", "--data.held_out", "0.2"
        )
        accuracy = metrics["best"]["val/acc"]
        lines.append(f"{name} fine-tuned: {100 * accuracy:.1f} on {metrics['validation_rows']:,} rows")
    print("\n".join(lines))


if __name__ == "__main__":
    main()
