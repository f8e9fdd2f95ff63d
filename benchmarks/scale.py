"""Measure how time and memory scale with the row count, for a tiny model, distinct texts and two views.

python benchmarks/scale.py [ROWS ROWS]
"""

import argparse
import csv
import sys
import tempfile
from pathlib import Path

from processes import measure_command

sys.path.append(str(Path(__file__).parents[1] / "tests"))
lazy import toy

WORDS = ("cat", "dog", "bird", "fish", "horse", "goat", "mouse", "frog")
WORDS_PER_TEXT = 7


def translate_to_english(texts, source, target):
    return [text.replace("sw", "") for text in texts]


def write_inputs(examples_path, translations_path, row_count):
    with examples_path.open("w", newline="") as examples_file, translations_path.open("w", newline="") as views_file:
        example_writer = csv.writer(examples_file)
        view_writer = csv.writer(views_file)
        example_writer.writerow(["language", "text", "label"])
        view_writer.writerow(["language", "view_language", "source_text", "text"])
        for row_index in range(row_count):
            words = [WORDS[row_index // len(WORDS) ** position % len(WORDS)] for position in range(WORDS_PER_TEXT)]
            source_text = " ".join(f"sw{word}" for word in words)
            example_writer.writerow(["sw", source_text, "abc"[row_index % 3]])
            view_writer.writerow(["sw", "en", source_text, " ".join(words)])


def measure_commands(command_names, row_count, directory):
    """Return each command's seconds and peak GB."""
    examples_path = directory / "rows.csv"
    translations_path = directory / "mt.csv"
    write_inputs(examples_path, translations_path, row_count)
    checkpoint = toy.save_tiny_model(directory / "model", classes=list("abc"), num_hidden_layers=1)
    scoring_flags = ["--checkpoint", checkpoint, "--translations", translations_path]
    translator_flags = ["--translator", "scale:translate_to_english"]
    flags = {
        "tta-test": [*scoring_flags, "--data.test", examples_path, "--out", directory / "run"],
        "predict": [*scoring_flags, "--input", examples_path, "--output", directory / "labels.csv"],
        "translate": [*translator_flags, "--input", examples_path, "--output", directory / "views.csv"],
    }
    environment = {"PYTHONPATH": str(Path(__file__).parent), "XNLI_TTA_CACHE": str(directory), "WANDB_MODE": "offline"}
    return {name: measure_command(name, *flags[name], **environment) for name in command_names}


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("row_counts", nargs="*", type=int, default=[100_000, 1_000_000])
    parser.add_argument("--only", nargs="+", default=["tta-test", "predict", "translate"])
    options = parser.parse_args()
    toy.transformers.logging.disable_progress_bar()

    measurements = []
    for row_count in options.row_counts:
        with tempfile.TemporaryDirectory() as directory:
            measurements.append(measure_commands(options.only, row_count, Path(directory)))
    small_row_count, large_row_count = options.row_counts
    for name in options.only:
        small_seconds, small_gigabytes = measurements[0][name]
        large_seconds, large_gigabytes = measurements[1][name]
        bytes_per_row = 1e9 * (large_gigabytes - small_gigabytes) / (large_row_count - small_row_count)
        print(
            f"{name}: {small_seconds:.0f} s and {small_gigabytes:.2f} GB, "
            f"then {large_seconds:.0f} s and {large_gigabytes:.2f} GB: "
            f"{large_seconds / small_seconds:.1f} times as long, {bytes_per_row:.0f} bytes per additional row"
        )


if __name__ == "__main__":
    main()
