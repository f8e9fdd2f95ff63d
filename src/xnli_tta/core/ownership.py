"""The files that xnli_tta writes into an output directory. No other file there is ever removed."""

from collections.abc import Iterable
from pathlib import Path

MANIFEST_FILE = "run.json"
CONFIG_FILE = "config.yaml"

_TRANSFORMERS_FILES = (
    "config.json",
    "generation_config.json",
    "model.safetensors",
    "model.safetensors.index.json",
    "model-?????-of-?????.safetensors",
    "tokenizer.json",
    "tokenizer_config.json",
    "special_tokens_map.json",
    "added_tokens.json",
    "chat_template.jinja",
    "vocab.txt",
    "vocab.json",
    "merges.txt",
    "bpe.codes",
    "dict.txt",
    "entity_vocab.json",
    "spm.model",
    "spiece.model",
    "tokenizer.model",
    "sentencepiece.model",
    "sentencepiece.bpe.model",
)
MODEL_FILES = (
    *_TRANSFORMERS_FILES,
    *(f"encoder/{name}" for name in _TRANSFORMERS_FILES),
    "head.safetensors",
    "trained_on.npy",
    "trained_on.json",
    "xnli_tta.json",
)
_TRAINING_FILES = ("metrics.json", "last.ckpt", *(f"model/{name}" for name in MODEL_FILES))
_FOLD_FILES = tuple(f"folds/[0-9]*/{name}" for name in (*_TRAINING_FILES, CONFIG_FILE, MANIFEST_FILE))
_REPORT_FILES = (
    "results.json",
    "predictions.parquet",
    "aggregator.json",
    "report.html",
    "table.csv",
    "table.md",
    "table.tex",
)
PART_FILES = f"parts/{'[0-9a-f]' * 16}/*.parquet"
# Glob patterns, relative to each command's --out, in addition to MANIFEST_FILE and CONFIG_FILE.
OUTPUT_FILES = {
    "fit": (*_TRAINING_FILES, *_FOLD_FILES),
    "tta-test": (
        *_REPORT_FILES,
        "scores.parquet",
        "bad_translations.jsonl",
        "parts/scores.parquet",
        "parts/bad_translations.jsonl",
        PART_FILES,
    ),
    "aggregate": _REPORT_FILES,
}


def find_files(directory: Path, patterns: Iterable[str]) -> list[Path]:
    """Return the files under `directory` that match the glob `patterns`, in the order of the patterns."""
    return [path for pattern in patterns for path in sorted(directory.glob(pattern)) if path.is_file()]


def get_fault_log_path(output_path: Path) -> Path:
    """Return the path of the file that lists the rejected translations of `output_path`."""
    return output_path.with_name(f"{output_path.name}.bad.jsonl")
