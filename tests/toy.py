"""A toy task and tiny models of real architectures.

The first word of the hypothesis determines the class. A tiny model is trained on English. Foreign words are out of its
vocabulary, so it classifies a foreign example correctly only through that example's English view.
"""

import csv
import os
import subprocess
import sys

import torch
import transformers

from xnli_tta.training.splits import TrainingSets

CLASSES = ["entailment", "neutral", "contradiction"]
CLASS_KEYWORDS = dict(zip(CLASSES, ["surely", "maybe", "never"], strict=True))
NOUNS = ["cat", "dog", "bird", "fish", "horse", "goat", "mouse", "frog"]
WORDS = [*CLASS_KEYWORDS.values(), *NOUNS, "the", "sees", "runs"]
TINY_MODEL_CONFIG = {"hidden_size": 32, "num_hidden_layers": 2, "num_attention_heads": 2, "intermediate_size": 64}
TRAINER_OPTIONS = {"accelerator": "cpu", "enable_progress_bar": False}


def generate_english_rows(row_count, start=0):
    """Return `row_count` labelled pairs, starting at row index `start`. Three consecutive rows share a premise."""
    rows = []
    for row_index in range(start, start + row_count):
        premise_index, class_index = divmod(row_index, len(CLASSES))
        label = CLASSES[class_index]
        nouns = [NOUNS[premise_index // len(NOUNS) ** exponent % len(NOUNS)] for exponent in range(3)]
        premise = f"the {nouns[0]} sees the {nouns[1]} {nouns[2]}" + " runs" * (premise_index % 5)
        rows.append({"premise": premise, "hypothesis": f"{CLASS_KEYWORDS[label]} the {nouns[0]} runs", "label": label})
    return rows


def generate_multilingual_rows(row_count, languages=("sw",), start=0):
    """Return examples that cycle through `languages`, and their translations into English."""
    examples = []
    translations = []
    for row_index, row in enumerate(generate_english_rows(row_count, start)):
        language = languages[row_index % len(languages)]
        premise = _prefix_words(row["premise"], language)
        hypothesis = _prefix_words(row["hypothesis"], language)
        examples.append({"language": language, "premise": premise, "hypothesis": hypothesis, "label": row["label"]})
        translations.append(
            {"language": language, "view_language": "en", "source_premise": premise, "source_hypothesis": hypothesis}
            | {"premise": row["premise"], "hypothesis": row["hypothesis"]}
        )
    return examples, translations


def _prefix_words(text, prefix):
    return " ".join(prefix + word for word in text.split())


def write_csv(path, rows, **dialect):
    with path.open("w", newline="", encoding="utf-8") as file:
        writer = csv.DictWriter(file, list(rows[0]), **dialect)
        writer.writeheader()
        writer.writerows(rows)
    return str(path)


def build_tiny_tokenizer(family):
    if family in ("roberta", "xlm-roberta"):
        pieces = ["<s>", "<pad>", "</s>", "<unk>", "<mask>"]
        vocabulary = [(piece, 0.0) for piece in pieces] + [(f"▁{word}", -1.0) for word in WORDS]
        return transformers.XLMRobertaTokenizer(vocab=vocabulary + [(character, -5.0) for character in "▁</s>"])
    pieces = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", *WORDS]
    tokenizer_class = transformers.DistilBertTokenizer if family == "distilbert" else transformers.BertTokenizer
    return tokenizer_class(vocab={piece: index for index, piece in enumerate(pieces)})


def save_tiny_model(output_directory, family="bert", classes=None, dtype=torch.float32, **config):
    """Save a randomly initialised classifier for `classes`, or an encoder without a head if `classes` is None."""
    torch.manual_seed(0)
    tokenizer = build_tiny_tokenizer(family)
    config = (
        TINY_MODEL_CONFIG
        | {"vocab_size": len(tokenizer), "max_position_embeddings": 64, "initializer_range": 0.2}
        | config
    )
    config["pad_token_id"] = tokenizer.pad_token_id
    if classes:
        config["id2label"] = dict(enumerate(classes))
    model_class = transformers.AutoModelForSequenceClassification if classes else transformers.AutoModel
    model = model_class.from_config(transformers.AutoConfig.for_model(family, **config))
    model.to(dtype).save_pretrained(output_directory)
    tokenizer.save_pretrained(output_directory)
    return str(output_directory)


def assert_same_training(first_directory, second_directory):
    """Assert that last.ckpt in `first_directory` and in `second_directory` contain approximately equal weights."""
    first_weights = _load_comparable_weights(first_directory)
    second_weights = _load_comparable_weights(second_directory)
    torch.testing.assert_close(first_weights, second_weights, atol=2e-5, rtol=0)


def _load_comparable_weights(fit_directory):
    """Load all weights except attention key biases, whose gradient is only rounding error that Adam amplifies."""
    state_dict = torch.load(f"{fit_directory}/last.ckpt", weights_only=True)["state_dict"]
    return {name: weight for name, weight in state_dict.items() if "key.bias" not in name}


def start_command(*arguments, script=None, **environment):
    """Start `python -m xnli_tta`, or `script` if given, with `arguments` in a subprocess."""
    program_arguments = [str(script)] if script else ["-m", "xnli_tta"]
    return subprocess.Popen(
        [sys.executable, *program_arguments, *map(str, arguments)],
        env=os.environ | environment,
        stdin=subprocess.DEVNULL,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
    )


def wait_for_exit(process, status=0):
    try:
        output = process.communicate(timeout=240)[0]
    finally:
        process.kill()
    assert process.returncode == status, output
    return output


def read_training_splits(data, seed):
    datasets = TrainingSets.from_options(data)
    splits = datasets.create_splits(seed)
    return splits.train, splits.validation, datasets.classes
