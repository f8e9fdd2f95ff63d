"""The xnli_tta implementation of each benchmark, through the command functions. Model loading is not timed."""

import functools
import json
import os
import shutil
import time
import timeit

import lightning as L
import pandas as pd
import torch
from processes import create_empty_cache

from xnli_tta import Predictor
from xnli_tta.cli import configure_allocators
from xnli_tta.commands.fit import fit
from xnli_tta.commands.predict import predict
from xnli_tta.commands.tta_test import tta_test
from xnli_tta.core.devices import prepare_process
from xnli_tta.model.cpu.int8 import build_int8_product
from xnli_tta.model.projections import build_frozen_projection, is_onednn_supported
from xnli_tta.options import DataOptions, FitData, ModelOptions, TtaData
from xnli_tta.translation import models

configure_allocators()  # as the command line does; torch reads its setting at its first allocation
event_times = []


class EventTimer(L.Callback):
    def on_predict_start(self, *_):
        event_times.append(time.perf_counter())

    on_predict_end = on_train_batch_end = on_predict_start


TRAINER_OPTIONS = {
    "accelerator": "cpu",
    "logger": False,
    "enable_progress_bar": False,
    "callbacks": ["product.EventTimer"],
}


@torch.inference_mode()
def measure_matrix_products(directory):
    """Return the GFLOP/s of a base encoder's largest matrix multiplication by dtype, which is the hardware limit."""
    prepare_process()
    linear, inputs = torch.nn.Linear(768, 3072), torch.rand(2048, 768)
    matmul_functions = {
        dtype: build_frozen_projection([linear], False, dtype)
        for dtype in (torch.float32, torch.bfloat16)
        if is_onednn_supported(dtype)
    }
    matmul_functions[torch.uint8] = build_int8_product(
        1000 * linear.weight, torch.ones(3072), linear.bias, list(matmul_functions)[-1]
    )
    rates = {}
    for dtype, matmul_function in matmul_functions.items():
        durations = timeit.repeat(functools.partial(matmul_function, (100 * inputs).to(dtype)), number=5, repeat=9)
        rates[str(dtype).removeprefix("torch.")] = (
            5 * 2 * len(inputs) * linear.weight.numel() / sorted(durations)[4] / 1e9
        )
    return (rates,)


def run_predict(pairs, directory, language, **flags):
    """Return the seconds of `predict`, including weight conversion and the precision check, and its predictions."""
    pd.DataFrame(pairs, columns=["premise", "hypothesis"]).to_parquet(directory / "in.parquet")
    paths = {"input": str(directory / "in.parquet"), "output": str(directory / "out.parquet")}
    predict(**paths, data=DataOptions(language=language), trainer=TRAINER_OPTIONS, **flags)
    return event_times[-1] - event_times[0], pd.read_parquet(paths["output"])["prediction"].tolist()


def score_pairs(checkpoint, pairs, directory):
    seconds, predictions = run_predict(pairs, directory, "en", checkpoint=checkpoint, views="none")
    return len(pairs) / seconds, predictions


def score_single_pairs(checkpoint, pairs, directory):
    predictor = Predictor(checkpoint, views="none", device="cpu")
    predictor(("a", "b"))
    start_time = time.perf_counter()
    predictions = [predictor(pair).label for pair in pairs]
    return len(pairs) / (time.perf_counter() - start_time), predictions


def train_model(checkpoint, rows, output_directory, seed, directory):
    rows.to_parquet(directory / "train.parquet")
    rows.head(12).assign(premise=lambda subset: subset["premise"] + " Yes.").to_parquet(
        directory / "validation.parquet"
    )
    data = FitData(train=str(directory / "train.parquet"), validation=str(directory / "validation.parquet"))
    fit(
        ModelOptions(name=checkpoint, max_length=128),
        data,
        trainer=TRAINER_OPTIONS | {"max_epochs": 1},
        seed=seed,
        out=str(output_directory or directory / "fit"),
    )
    return 32 * (len(event_times) - 1) / (event_times[-1] - event_times[0]), None


def fit_policy(checkpoint, translator, rows, output_directory, directory):
    rows.to_parquet(output_directory.with_suffix(".parquet"))
    tta_test(
        checkpoint,
        data=TtaData(test=str(output_directory.with_suffix(".parquet"))),
        translator=translator,
        trainer=TRAINER_OPTIONS,
        out=str(output_directory),
    )
    return (json.loads((output_directory / "results.json").read_text())["languages"]["fr"]["policy"],)


def record_calls(method_name, calls):
    """Append the seconds and the arguments of each call of a `TranslationModel` method to `calls`."""
    method = getattr(models.TranslationModel, method_name)

    def call_with_timer(self, *arguments):
        start_time = time.perf_counter()
        result = method(self, *arguments)
        calls.append((time.perf_counter() - start_time, arguments))
        return result

    setattr(models.TranslationModel, method_name, call_with_timer)


def measure_adaptive_prediction(aggregator_directory, margin_threshold, pairs, directory):
    """Predict with an empty cache. If `margin_threshold` is set, translate every row whose margin is below it."""
    if margin_threshold:
        aggregator_directory = shutil.copytree(aggregator_directory, directory / "policy")
        content = json.loads((aggregator_path := aggregator_directory / "aggregator.json").read_text())
        content["languages"]["fr"]["policies"][0] |= {"order": ["original", "en"], "threshold": margin_threshold}
        aggregator_path.write_text(json.dumps(content))
    os.environ |= create_empty_cache(directory / "cache")
    loading_calls = []
    translation_calls = []
    record_calls("__init__", loading_calls)
    record_calls("load_engine", loading_calls)
    record_calls("translate_sentences", translation_calls)
    seconds, predictions = run_predict(pairs, directory, "fr", aggregator=str(aggregator_directory), adaptive=True)
    sentence_count = sum(len(arguments[0]) for _, arguments in translation_calls)
    print(f"  adaptive translated {sentence_count} sentences for {len(pairs)} pairs", flush=True)
    return len(pairs) / (seconds - sum(duration for duration, _ in loading_calls)), predictions
