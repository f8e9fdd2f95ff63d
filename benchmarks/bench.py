"""Measure every feature's speed and peak memory on a CPU, and those of its peers in the same run.

    make bench DATA=... MBERT=... XLMR=...

MBERT and XLMR are fine-tuned NLI models' Hugging Face directories. docs/results.md says what DATA contains.
The exit status is 1 if a speed, memory or accuracy requirement is not met.
"""

import argparse
import os
import sys
import tempfile
from pathlib import Path

import numpy as np
import pandas as pd
from commands import measure_commands, measure_large_tables
from processes import TRAINER_ENVIRONMENTS, check_requirement, exit_with_requirements, list_pairs, measure_function

MDEBERTA_MODEL_NAME, FLAN_MODEL_NAME = "MoritzLaurer/mDeBERTa-v3-base-mnli-xnli", "google/flan-t5-base"
PRETRAINED_MODEL_NAME = "google-bert/bert-base-multilingual-cased"
COMPARED_ROW_COUNT, SCORED_ROW_COUNT = 2048, 8192  # peers have no fixed cost, so they score fewer rows
TRAINED_ROW_COUNT, SEED_COUNT = 8000, 3  # training rows and seeds of compare_accuracy
AVX2_ENVIRONMENT = {"ONEDNN_MAX_CPU_ISA": "AVX2", "MKL_ENABLE_INSTRUCTIONS": "AVX2", "ATEN_CPU_CAPABILITY": "avx2"}
DEFAULT_SECTIONS = ("limit", "mbert", "xlm-r", "avx2", "api", "training", "adaptive", "tables", "features")
float32_results = {}


def check_ratio(title, product_rate, peer_rate, min_ratio):
    check_requirement(
        f"{title}: {product_rate / peer_rate:.2f} times; must reach {min_ratio}",
        product_rate >= min_ratio * peer_rate,
    )


def check_baseline_ratio(title, product_rate, peer_rate, min_ratio):
    """Enforce `min_ratio` only if the CPU supports bfloat16, which causes most of the speedup. Else print the ratio."""
    if measure_function("peers.has_bfloat16")[0]:
        check_ratio(title, product_rate, peer_rate, min_ratio)
    else:
        print(f"{title}: {product_rate / peer_rate:.2f} times", flush=True)


def measure_implementation(
    function_name, *arguments, rows=None, expected_predictions=None, max_gigabytes=None, **environment
):
    """Return the rows per second and the predictions. The rate is 0 if they deviate from `expected_predictions`."""
    rate, predictions, peak_gigabytes = measure_function(function_name, *arguments, **environment)
    line, is_accurate = f"  {function_name}: {rate:.2f} rows/s, {peak_gigabytes:.1f} GB", True
    if rows is not None:
        predictions, labels = np.array(predictions[: len(rows)]), rows["label"].to_numpy()
        line += f", accuracy {100 * np.mean(predictions == labels):.1f} on {len(rows):,}"
        if expected_predictions is not None:
            agreement = np.mean(predictions == expected_predictions)
            accuracy_difference = np.mean(predictions == labels) - np.mean(expected_predictions == labels)
            is_accurate = agreement >= 0.99 and abs(accuracy_difference) <= 0.003
            line += f", {100 * agreement:.1f}% of predictions equal float32's"
            if not is_accurate:
                line += ", so it is excluded (requires 99% agreement and an accuracy within 0.3 points)"
    print(line, flush=True)
    if max_gigabytes:
        check_requirement(f"  under {max_gigabytes} GB", peak_gigabytes < max_gigabytes)
    return rate * is_accurate, predictions


def print_hardware_limit():
    for title, environment in {"This CPU": {}, "Restricted to AVX2": AVX2_ENVIRONMENT}.items():
        rates = measure_function("product.measure_matrix_products", **environment)[0]
        print(f"{title}, GFLOP/s:", ", ".join(f"{name} {rate:.0f}" for name, rate in rates.items()), flush=True)


def measure_float32(checkpoint, rows):
    """Return transformers' float32 rate and predictions for `rows`, cached by `checkpoint`."""
    if checkpoint not in float32_results:
        float32_results[checkpoint] = measure_implementation(
            "peers.score_sorted", checkpoint, list_pairs(rows), rows=rows
        )
    return float32_results[checkpoint]


def compare_scoring(checkpoint, rows, directory, max_gigabytes=None):
    compared_rows, onnx_path = rows.head(COMPARED_ROW_COUNT), str(directory / "model.onnx")
    token_count = measure_function("peers.export_onnx", checkpoint, onnx_path, list_pairs(rows))[0]
    print(f"{checkpoint}, {token_count:.1f} tokens per pair")
    best_peer_rate, expected_predictions = measure_float32(checkpoint, compared_rows)

    def measure_peer(function_name, row_count):
        return measure_implementation(
            f"peers.{function_name}",
            checkpoint,
            onnx_path,
            list_pairs(rows.head(row_count)),
            rows=rows.head(row_count),
            expected_predictions=expected_predictions[:row_count],
        )[0]

    # A quarter of the rows usually shows that int8 is too inaccurate.
    if measure_peer("score_ctranslate2_int8", COMPARED_ROW_COUNT // 4):
        best_peer_rate = max(best_peer_rate, measure_peer("score_ctranslate2_int8", COMPARED_ROW_COUNT))
    best_peer_rate = max(
        best_peer_rate,
        measure_peer("score_openvino", COMPARED_ROW_COUNT)
        or measure_peer("score_openvino_float32", COMPARED_ROW_COUNT),
    )
    product_rate = measure_implementation(
        "product.score_pairs",
        checkpoint,
        list_pairs(rows),
        rows=compared_rows,
        expected_predictions=expected_predictions,
        max_gigabytes=max_gigabytes,
    )[0]
    check_ratio("Scoring, against the fastest peer within the accuracy tolerance", product_rate, best_peer_rate, 1.1)
    baseline_rate = measure_implementation("peers.score_padded", checkpoint, list_pairs(rows.head(64)))[0]
    check_baseline_ratio("Scoring, against baseline transformers", product_rate, baseline_rate, 8)


def compare_without_bfloat16(checkpoint, rows):
    expected_predictions = measure_float32(checkpoint, compared_rows := rows.head(COMPARED_ROW_COUNT))[1]
    peer_rate = measure_implementation(
        "peers.score_sorted", checkpoint, list_pairs(rows.head(COMPARED_ROW_COUNT // 4)), **AVX2_ENVIRONMENT
    )[0]
    product_rate = measure_implementation(
        "product.score_pairs",
        checkpoint,
        list_pairs(compared_rows),
        rows=compared_rows,
        expected_predictions=expected_predictions,
        max_gigabytes=2.5,
        **AVX2_ENVIRONMENT,
    )[0]
    check_ratio("Without bfloat16", product_rate, peer_rate, 1.1)


def compare_single_pairs(checkpoint, rows):
    product_rate = measure_implementation("product.score_single_pairs", checkpoint, list_pairs(rows))[0]
    check_ratio(
        "One pair at a time",
        product_rate,
        measure_implementation("peers.score_pipeline", checkpoint, list_pairs(rows))[0],
        2,
    )


def compare_training(rows):
    product_rate = measure_implementation(
        "product.train_model",
        PRETRAINED_MODEL_NAME,
        rows,
        None,
        0,
        max_gigabytes=6,
    )[0]
    peer_rate = max(
        measure_implementation("peers.train_model", PRETRAINED_MODEL_NAME, rows, None, 0, True, **environment)[0]
        for environment in TRAINER_ENVIRONMENTS
    )
    check_ratio("Fine-tuning, against the tuned Trainer", product_rate, peer_rate, 1.4)
    # All baseline batches have the same padded shape, so three steps are enough to measure the rate.
    baseline_rate = measure_implementation("peers.train_model", PRETRAINED_MODEL_NAME, rows.head(96), None, 0, False)[0]
    check_baseline_ratio("Fine-tuning, against the baseline Trainer", product_rate, baseline_rate, 6)


def compare_accuracy(mnli_rows, test_rows, first_seed, directory):
    """Compare the mean accuracy of xnli_tta and the Trainer, with identical rows, seeds, hyperparameters and scorer."""

    def compute_accuracy(model_directory):
        return 100 * np.mean(
            measure_implementation(
                "product.score_pairs",
                str(model_directory),
                list_pairs(test_rows),
                rows=test_rows,
            )[1]
            == test_rows["label"].to_numpy()
        )

    accuracies = []
    for seed in range(first_seed, first_seed + SEED_COUNT):
        rows = mnli_rows.sample(TRAINED_ROW_COUNT, random_state=seed)
        with tempfile.TemporaryDirectory(dir=directory) as temporary_directory:
            product_output_directory = Path(temporary_directory, "product")
            peer_output_directory = Path(temporary_directory, "peer")
            measure_implementation("product.train_model", PRETRAINED_MODEL_NAME, rows, product_output_directory, seed)
            measure_implementation("peers.train_model", PRETRAINED_MODEL_NAME, rows, peer_output_directory, seed, True)
            accuracies.append(
                (compute_accuracy(product_output_directory / "model"), compute_accuracy(peer_output_directory))
            )
    product_accuracy, peer_accuracy = np.mean(accuracies, axis=0)
    check_requirement(
        f"Mean accuracy: xnli_tta {product_accuracy:.1f}, Trainer {peer_accuracy:.1f}; must be at most 2 points lower",
        product_accuracy >= peer_accuracy - 2,
    )


def compare_adaptive(rows, fitting_rows, converted_directory, directory):
    print(
        "  policy:",
        measure_function(
            "product.fit_policy", MDEBERTA_MODEL_NAME, FLAN_MODEL_NAME, fitting_rows, directory / "policy"
        )[0],
    )
    rates = {
        title: measure_implementation(
            "product.measure_adaptive_prediction", directory / "policy", margin_threshold, list_pairs(rows), rows=rows
        )[0]
        for title, margin_threshold in {"Adaptive": None, "Forced to translate": 0.7}.items()
    }
    tuned_rate = measure_implementation(
        "peers.run_tuned_tta", MDEBERTA_MODEL_NAME, converted_directory, list_pairs(rows), rows=rows
    )[0]
    standard_rate = measure_implementation("peers.run_standard_tta", MDEBERTA_MODEL_NAME, list_pairs(rows.head(32)))[0]
    for title, product_rate in rates.items():
        check_ratio(f"{title}, against tuned peers", product_rate, tuned_rate, 2)
        check_ratio(f"{title}, against the standard script", product_rate, standard_rate, 12)


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("data", type=Path)
    parser.add_argument("mbert")
    parser.add_argument("xlmr", nargs="?")
    parser.add_argument("--only", nargs="+", choices=[*DEFAULT_SECTIONS, "accuracy"])
    parser.add_argument("--seed", type=int, default=0, help="the row sampling seed, and the first training seed")
    arguments = parser.parse_args()
    if arguments.only and "xlm-r" in arguments.only and not arguments.xlmr:
        parser.error("--only xlm-r requires the xlmr argument, the directory of a fine-tuned XLM-R model")
    section_names = arguments.only or DEFAULT_SECTIONS
    sys.path.append(str(Path(__file__).parents[1] / "tests"))
    xnli_rows, mbert_checkpoint = pd.read_parquet(arguments.data / "xnli/test.parquet"), arguments.mbert
    rows = xnli_rows.drop_duplicates(["premise", "hypothesis"]).sample(SCORED_ROW_COUNT, random_state=arguments.seed)
    mnli_rows = pd.read_parquet(arguments.data / "mnli/train.parquet")
    french_rows, english_rows = xnli_rows.query("language == 'fr'"), xnli_rows.query("language == 'en'")
    premise_indices = np.random.default_rng(arguments.seed).permutation(len(french_rows) // 3)
    french_rows = french_rows.iloc[(3 * premise_indices[:, None] + np.arange(3)).ravel()]

    with tempfile.TemporaryDirectory() as temporary_directory:
        directory, converted_directory = Path(temporary_directory), str(Path(temporary_directory, "converted"))
        os.environ |= {"WANDB_MODE": "offline", "XNLI_TTA_CACHE": str(directory / "cache"), "CUDA_VISIBLE_DEVICES": ""}
        if {"adaptive", "features"} & set(section_names):
            measure_function("peers.convert_translator", converted_directory)
        sections = {
            "limit": print_hardware_limit,
            "mbert": lambda: compare_scoring(mbert_checkpoint, rows, directory, max_gigabytes=2.5),
            "xlm-r": lambda: arguments.xlmr and compare_scoring(arguments.xlmr, rows, directory),
            "avx2": lambda: compare_without_bfloat16(mbert_checkpoint, rows),
            "api": lambda: compare_single_pairs(mbert_checkpoint, rows.head(200)),
            "training": lambda: compare_training(mnli_rows.sample(1024, random_state=arguments.seed)),
            "accuracy": lambda: compare_accuracy(mnli_rows, english_rows, arguments.seed, directory),
            "adaptive": lambda: compare_adaptive(
                french_rows.head(300), french_rows.tail(450), converted_directory, directory
            ),
            "features": lambda: measure_commands(
                mbert_checkpoint, FLAN_MODEL_NAME, converted_directory, french_rows.iloc[300:], english_rows, directory
            ),
            "tables": lambda: measure_large_tables(arguments.data, directory),
        }
        for name in section_names:
            sections[name]()
    exit_with_requirements()


if __name__ == "__main__":
    main()
