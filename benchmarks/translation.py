"""Compare translation speed and quality on a CPU with float32 `generate` in batches of 32.

    python benchmarks/translation.py DATA

DATA contains xnli/test.parquet. Both implementations use 4 beams, and model loading is not timed.
xnli_tta starts with an empty cache.
"""

import argparse
import os
import tempfile
import time
from pathlib import Path

import pandas as pd
import sacrebleu
import torch
import transformers
from processes import measure_function
from random_models import save_random_marian

from xnli_tta.translation import ctranslate2_engine, models
from xnli_tta.translation import translator as pipeline

FLAN_MODEL_NAME = "google/flan-t5-base"
BEAM_COUNT = 4
FIXED_OUTPUT_LENGTH = 24


def translate_with_generate(model_name, texts, output_length, directory):
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    tokenizer = transformers.AutoTokenizer.from_pretrained(model_name)
    model = transformers.AutoModelForSeq2SeqLM.from_pretrained(model_name, dtype=torch.float32)
    prompt = "translate French to English: " if model_name == FLAN_MODEL_NAME else ""
    outputs, start_time = [], time.perf_counter()
    for start_index in range(0, len(texts), 32):
        inputs = tokenizer(
            [prompt + text for text in texts[start_index : start_index + 32]], padding=True, return_tensors="pt"
        )
        output_ids = model.generate(**inputs, num_beams=BEAM_COUNT, max_new_tokens=output_length or 128)
        outputs += tokenizer.batch_decode(output_ids, skip_special_tokens=True)
    return time.perf_counter() - start_time, outputs


def translate_with_product(model_name, texts, output_length, directory):
    transformers.logging.disable_progress_bar()
    os.environ["XNLI_TTA_CACHE"] = str(directory)
    if output_length:
        ctranslate2_engine.MIN_AGREEMENT = 0  # with random weights, rounding errors change the top token
        pipeline.require_valid_outputs = lambda *_: None  # this check rejects repetitive output
        models.get_output_limit = lambda _: output_length
    translator = pipeline.Translator(model_name)
    recipe = translator.build_recipe(["fr", "en"])
    translator.translate_texts(["Le modèle est chargé.", "Il fait beau.", "Nous partons demain matin."], recipe)
    start_time = time.perf_counter()
    outputs = [translation.text for translation in translator.translate_texts(texts, recipe)]
    return time.perf_counter() - start_time, outputs


def compare_translation(title, model_name, texts, references=None):
    output_length = None if references else FIXED_OUTPUT_LENGTH
    (peer_seconds, peer_outputs, peer_gigabytes), (product_seconds, product_outputs, product_gigabytes) = (
        measure_function(function, model_name, texts, output_length)
        for function in (translate_with_generate, translate_with_product)
    )
    print(f"{title}: generate {peer_seconds:.1f} s ({peer_gigabytes:.1f} GB)", end="")
    print(f", xnli_tta {product_seconds:.1f} s ({product_gigabytes:.1f} GB)", end="")
    print(f", {peer_seconds / product_seconds:.1f} times as fast", flush=True)
    if references:
        chrf_scores = [
            sacrebleu.corpus_chrf(outputs, [references]).score for outputs in (peer_outputs, product_outputs)
        ]
        print(
            f"  chrF against the reference translations: generate {chrf_scores[0]:.1f}, xnli_tta {chrf_scores[1]:.1f}",
            flush=True,
        )


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("data", type=Path)
    parser.add_argument("--pairs", type=int, default=300, help="the number of XNLI test pairs")
    parser.add_argument("--only", choices=["flan", "marian"])
    arguments = parser.parse_args()
    table = pd.read_parquet(arguments.data / "xnli/test.parquet").groupby("language").head(arguments.pairs)
    french_texts, english_texts = (
        table.loc[table["language"] == language, ["premise", "hypothesis"]].to_numpy().ravel().tolist()
        for language in ("fr", "en")
    )
    print(
        f"{len(french_texts)} texts, {len(set(french_texts))} distinct, {torch.get_num_threads()} threads", flush=True
    )
    if arguments.only != "marian":
        compare_translation(FLAN_MODEL_NAME, FLAN_MODEL_NAME, french_texts, english_texts)
    if arguments.only != "flan":
        with tempfile.TemporaryDirectory() as directory:
            checkpoint = save_random_marian(Path(directory, "marian"), french_texts)
            compare_translation(
                f"Marian, random weights, {FIXED_OUTPUT_LENGTH} output tokens", checkpoint, french_texts
            )


if __name__ == "__main__":
    main()
