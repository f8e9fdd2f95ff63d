"""Tuned peer implementations for a CPU. Scorers return rows per second and predictions; loading is not timed."""

import atexit
import os
import time
import warnings
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import torch
import transformers

FLAN_MODEL_NAME, TRANSLATION_PROMPT, BEAM_COUNT = "google/flan-t5-base", "translate French to English: ", 4
TOKEN_BUDGET = 1024  # tokens per batch
CORE_COUNT = torch.get_num_threads()
# Emulated bfloat16 is several times slower than float32.
HAS_BFLOAT16 = any(torch.cpu.get_capabilities().get(name) for name in ("avx512_bf16", "amx_bf16"))
FASTEST_DTYPE = torch.bfloat16 if HAS_BFLOAT16 else torch.float32


def has_bfloat16(directory):
    return (HAS_BFLOAT16,)


def load_classifier(checkpoint, dtype=torch.float32, **options):
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    model = transformers.AutoModelForSequenceClassification.from_pretrained(checkpoint, dtype=dtype, **options)
    return model, transformers.AutoTokenizer.from_pretrained(checkpoint)


def iterate_sorted_batches(tokenizer, pairs, tensor_type="np"):
    encodings = tokenizer(*map(list, zip(*pairs, strict=True)), truncation=True)
    sorted_indices = sorted(range(len(pairs)), key=lambda row_index: -len(encodings["input_ids"][row_index]))
    while sorted_indices:
        batch_size = max(1, TOKEN_BUDGET // len(encodings["input_ids"][sorted_indices[0]]))
        row_indices, sorted_indices = sorted_indices[:batch_size], sorted_indices[batch_size:]
        yield (
            row_indices,
            dict(
                tokenizer.pad(
                    {
                        name: [sequences[row_index] for row_index in row_indices]
                        for name, sequences in encodings.items()
                    },
                    return_tensors=tensor_type,
                )
            ),
        )


def measure_scoring(pairs, config, score_batches):
    """Return rows per second and predictions. `score_batches` returns (row indices, logits) per batch."""
    list(score_batches(pairs[:4]))
    start_time, predictions = time.perf_counter(), np.empty(len(pairs), dtype=object)
    for row_indices, logits in score_batches(pairs):
        predictions[row_indices] = [config.id2label[class_index] for class_index in np.argmax(logits, axis=1).tolist()]
    return len(pairs) / (time.perf_counter() - start_time), predictions.tolist()


@torch.inference_mode()
def compute_sorted_logits(model, tokenizer, pairs):
    return [
        (row_indices, model(**inputs).logits.float().numpy())
        for row_indices, inputs in iterate_sorted_batches(tokenizer, pairs, "pt")
    ]


def score_sorted(checkpoint, pairs, directory):
    model, tokenizer = load_classifier(checkpoint)
    return measure_scoring(
        pairs, model.config, lambda pair_subset: compute_sorted_logits(model, tokenizer, pair_subset)
    )


def run_scoring_script(checkpoint, pairs, directory):
    """Return the seconds of scoring, with the model loaded."""
    model, tokenizer = load_classifier(checkpoint, FASTEST_DTYPE)
    start_time = time.perf_counter()
    compute_sorted_logits(model, tokenizer, pairs)
    return (time.perf_counter() - start_time,)


@torch.inference_mode()
def compute_padded_logits(model, tokenizer, pairs, **padding_options):
    for start_index in range(0, len(pairs), 32):
        inputs = tokenizer(
            *map(list, zip(*pairs[start_index : start_index + 32], strict=True)),
            truncation=True,
            return_tensors="pt",
            **padding_options,
        )
        yield list(range(start_index, min(start_index + 32, len(pairs)))), model(**inputs).logits.detach().numpy()


def score_padded(checkpoint, pairs, directory):
    model, tokenizer = load_classifier(checkpoint)
    return measure_scoring(
        pairs,
        model.config,
        lambda pair_subset: compute_padded_logits(model, tokenizer, pair_subset, padding="max_length", max_length=128),
    )


def export_onnx(checkpoint, onnx_path, pairs, directory):
    """Export `checkpoint` to `onnx_path`, and return the mean token count of `pairs`."""
    model, tokenizer = load_classifier(checkpoint)
    inputs = dict(tokenizer(["a b c", "a"], ["d", "e"], padding=True, return_tensors="pt"))
    input_names = [name for name in ("input_ids", "attention_mask", "token_type_ids") if name in inputs]
    dynamic_axes = {name: {0: "batch", 1: "length"} for name in input_names}
    with warnings.catch_warnings(action="ignore"):
        torch.onnx.export(
            model, (), onnx_path, kwargs=inputs, input_names=input_names, dynamic_axes=dynamic_axes, dynamo=False
        )
    return (np.mean([len(tokenizer(*pair)["input_ids"]) for pair in pairs]),)


def score_openvino_float32(*arguments):
    return score_openvino(*arguments, INFERENCE_PRECISION_HINT="f32")


def score_openvino(checkpoint, onnx_path, pairs, directory, **options):
    """Score `pairs` with OpenVINO, by default in bfloat16 if the CPU supports it."""
    os.environ["CI"] = "true"  # disables OpenVINO's telemetry
    import openvino

    config, tokenizer = (
        transformers.AutoConfig.from_pretrained(checkpoint),
        transformers.AutoTokenizer.from_pretrained(checkpoint),
    )
    compiled_model = (core := openvino.Core()).compile_model(onnx_path, "CPU", {"NUM_STREAMS": CORE_COUNT, **options})

    queue = openvino.AsyncInferQueue(compiled_model)
    atexit.register(lambda *_: os._exit(0), core, compiled_model, queue)  # their destructors sometimes hang

    def score_batches(pair_subset):
        results = []
        queue.set_callback(
            lambda request, row_indices: results.append((row_indices, request.get_output_tensor(0).data.copy()))
        )
        for row_indices, inputs in iterate_sorted_batches(tokenizer, pair_subset):
            queue.start_async(inputs, row_indices)
        queue.wait_all()
        return results

    return measure_scoring(pairs, config, score_batches)


def score_ctranslate2_int8(checkpoint, onnx_path, pairs, directory):
    import ctranslate2

    model, tokenizer = load_classifier(checkpoint)
    ctranslate2.converters.TransformersConverter(checkpoint).convert(str(directory / "model"), quantization="int8")
    encoder = ctranslate2.Encoder(str(directory / "model"), inter_threads=CORE_COUNT, intra_threads=1)
    has_pooler = model.config.model_type == "bert"  # CTranslate2 includes BERT's pooler, but not XLM-R's head

    @torch.inference_mode()
    def encode_batch(batch):
        row_indices, inputs = batch
        lengths = inputs["attention_mask"].sum(axis=1)
        sequences = {
            name: [row[:length].tolist() for row, length in zip(array, lengths, strict=True)]
            for name, array in inputs.items()
        }
        output = encoder.forward_batch(sequences["input_ids"], token_type_ids=sequences.get("token_type_ids"))
        hidden_states = np.array(output.pooler_output if has_pooler else output.last_hidden_state)
        return row_indices, model.classifier(torch.from_numpy(hidden_states)).numpy()

    with ThreadPoolExecutor(CORE_COUNT) as executor:
        return measure_scoring(
            pairs,
            model.config,
            lambda pair_subset: executor.map(encode_batch, iterate_sorted_batches(tokenizer, pair_subset)),
        )


def score_pipeline(checkpoint, pairs, directory):
    model, tokenizer = load_classifier(checkpoint)
    classifier = transformers.pipeline("text-classification", model, tokenizer=tokenizer, device="cpu")
    classifier({"text": "a", "text_pair": "b"})
    start_time = time.perf_counter()
    predictions = [classifier({"text": premise, "text_pair": hypothesis})["label"] for premise, hypothesis in pairs]
    return len(pairs) / (time.perf_counter() - start_time), predictions


def train_model(checkpoint, rows, output_directory, seed, is_tuned, directory):
    """Run the Trainer: in FASTEST_DTYPE with length grouping if `is_tuned`, else in float32 padded to 128 tokens."""
    transformers.set_seed(seed)
    id2label = dict(enumerate(sorted(rows["label"].unique())))
    model, tokenizer = load_classifier(
        checkpoint, id2label=id2label, label2id={name: index for index, name in id2label.items()}
    )
    tokenizer_options = {"truncation": True, "max_length": 128, "padding": not is_tuned and "max_length"}
    train_dataset = [
        dict(tokenizer(row.premise, row.hypothesis, **tokenizer_options), label=model.config.label2id[row.label])
        for row in rows.itertuples()
    ]
    step_times = []

    class StepTimer(transformers.TrainerCallback):
        def on_step_end(self, *_, **__):
            step_times.append(time.perf_counter())

    options = {"bf16": HAS_BFLOAT16, "train_sampling_strategy": "group_by_length"} if is_tuned else {}
    arguments = transformers.TrainingArguments(
        directory, per_device_train_batch_size=32, num_train_epochs=1, optim="adamw_torch_fused", use_cpu=True,
        learning_rate=5e-5, weight_decay=0.01, warmup_steps=0.06, save_strategy="no",
        report_to="none", disable_tqdm=True, seed=seed, **options,
    )  # fmt: skip
    trainer = transformers.Trainer(
        model, arguments, train_dataset=train_dataset, processing_class=tokenizer, callbacks=[StepTimer()]
    )
    trainer.remove_callback(transformers.PrinterCallback)
    trainer.train()
    trainer.save_model(output_directory or directory)
    return (32 * (len(step_times) - 1) / (step_times[-1] - step_times[0]) if step_times[1:] else None), None


def measure_mean_of_views(model, pairs, translate_texts, compute_logits):
    start_time = time.perf_counter()
    english_texts = iter(translate_texts([text for pair in pairs for text in pair]))
    probabilities = np.zeros((2 * len(pairs), model.config.num_labels))
    for row_indices, logits in compute_logits(pairs + list(zip(english_texts, english_texts, strict=True))):
        probabilities[row_indices] = torch.from_numpy(logits).softmax(-1).numpy()
    class_indices = probabilities.reshape(2, len(pairs), -1).sum(axis=0).argmax(axis=1)
    return len(pairs) / (time.perf_counter() - start_time), [
        model.config.id2label[class_index] for class_index in class_indices.tolist()
    ]


def convert_translator(converted_directory, directory):
    import ctranslate2

    transformers.logging.disable_progress_bar()
    ctranslate2.converters.TransformersConverter(FLAN_MODEL_NAME).convert(converted_directory, quantization="int8")
    return ()


def load_translator(converted_directory):
    import ctranslate2

    engine = ctranslate2.Translator(converted_directory, inter_threads=CORE_COUNT, intra_threads=1)
    translation_tokenizer = transformers.AutoTokenizer.from_pretrained(FLAN_MODEL_NAME)
    torch.set_num_threads(CORE_COUNT)

    def translate_texts(texts):
        batch = [
            translation_tokenizer.convert_ids_to_tokens(translation_tokenizer.encode(TRANSLATION_PROMPT + text))
            for text in texts
        ]
        results = engine.translate_batch(batch, max_batch_size=16, beam_size=BEAM_COUNT, max_decoding_length=128)
        return [translation_tokenizer.convert_tokens_to_string(result.hypotheses[0]) for result in results]

    return translate_texts


def run_translation_script(converted_directory, pairs, directory):
    return (load_translator(converted_directory)([text for pair in pairs for text in pair]),)


def run_tuned_tta(checkpoint, converted_directory, pairs, directory):
    """Translate every text with CTranslate2 in int8, then score both views with transformers in FASTEST_DTYPE."""
    (model, tokenizer), translate_texts = (
        load_classifier(checkpoint, FASTEST_DTYPE),
        load_translator(converted_directory),
    )
    return measure_mean_of_views(
        model, pairs, translate_texts, lambda pair_subset: compute_sorted_logits(model, tokenizer, pair_subset)
    )


def run_standard_tta(checkpoint, pairs, directory):
    """Translate with `generate`, then score with transformers, in float32 and in batches of 32."""
    (model, tokenizer), translation_tokenizer = (
        load_classifier(checkpoint),
        transformers.AutoTokenizer.from_pretrained(FLAN_MODEL_NAME),
    )
    translation_model = transformers.AutoModelForSeq2SeqLM.from_pretrained(FLAN_MODEL_NAME, dtype=torch.float32)

    def translate_texts(texts):
        for start_index in range(0, len(texts), 32):
            inputs = translation_tokenizer(
                [TRANSLATION_PROMPT + text for text in texts[start_index : start_index + 32]],
                padding=True,
                return_tensors="pt",
            )
            yield from translation_tokenizer.batch_decode(
                translation_model.generate(**inputs, num_beams=BEAM_COUNT, max_new_tokens=128), skip_special_tokens=True
            )

    return measure_mean_of_views(
        model,
        pairs,
        translate_texts,
        lambda pair_subset: compute_padded_logits(model, tokenizer, pair_subset, padding=True),
    )
