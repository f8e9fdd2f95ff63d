"""Tuned peer implementations for a GPU. Their timings exclude model loading."""

import time

import numpy as np
import pandas as pd
import torch
import transformers
from sentence_transformers import CrossEncoder

UNTIMED_STEP_COUNT = 50
BEAM_COUNT = 4


def get_time():
    torch.cuda.synchronize()
    return time.perf_counter()


def measure_seconds(function, *arguments):
    start_time = get_time()
    function(*arguments)
    return get_time() - start_time


def load_classifier(checkpoint, dtype):
    model = transformers.AutoModelForSequenceClassification.from_pretrained(checkpoint, dtype=dtype)
    return model.cuda(), transformers.AutoTokenizer.from_pretrained(checkpoint)


def write_predictions(table, probabilities, config, output_path):
    classes = np.array([config.id2label[index] for index in range(config.num_labels)])
    columns = {f"p_{name}": probabilities[:, index] for index, name in enumerate(classes)}
    table.assign(prediction=classes[probabilities.argmax(1)], **columns).to_parquet(output_path)


@torch.inference_mode()
def predict_sorted(model, tokenizer, token_budget, input_path, output_path):
    """Predict in length-sorted batches. Pad in NumPy, which is several times faster than `tokenizer.pad`."""
    table = pd.read_parquet(input_path)
    text_columns = table["premise"].tolist(), table["hypothesis"].tolist()
    encodings = tokenizer(*text_columns, truncation=True, return_attention_mask=False)
    lengths = np.array(list(map(len, encodings["input_ids"])))
    sorted_indices = np.argsort(-lengths)
    batch_logits = []
    start_index = 0
    while start_index < len(sorted_indices):
        row_indices = sorted_indices[start_index : start_index + token_budget // lengths[sorted_indices[start_index]]]
        mask = np.arange(lengths[row_indices[0]]) < lengths[row_indices, None]
        inputs = {"attention_mask": mask}
        for name, sequences in encodings.items():
            inputs[name] = np.zeros(mask.shape, np.int64)
            inputs[name][mask] = [token for row_index in row_indices.tolist() for token in sequences[row_index]]
        batch_logits.append(model(**{name: torch.from_numpy(array).cuda() for name, array in inputs.items()}).logits)
        start_index += len(row_indices)
    probabilities = torch.cat(batch_logits).float().softmax(-1).cpu().numpy()[np.argsort(sorted_indices)]
    write_predictions(table, probabilities, model.config, output_path)


def load_cross_encoder(checkpoint):
    return CrossEncoder(checkpoint, device="cuda", model_kwargs={"dtype": torch.bfloat16})


def predict_cross_encoder(model, batch_size, input_path, output_path):
    table = pd.read_parquet(input_path)
    pairs = list(zip(table["premise"], table["hypothesis"], strict=True))
    probabilities = model.predict(pairs, batch_size=batch_size, apply_softmax=True, convert_to_tensor=True)
    write_predictions(table, probabilities.float().cpu().numpy(), model.config, output_path)


class StepTimer(transformers.TrainerCallback):
    def on_step_end(self, arguments, state, control, **_):
        if state.global_step == UNTIMED_STEP_COUNT:
            self.start_time = get_time()
        if state.global_step == state.max_steps:
            self.seconds = get_time() - self.start_time


def measure_trainer(checkpoint, rows, directory):
    model, tokenizer = load_classifier(checkpoint, torch.float32)
    encodings = tokenizer(rows["premise"].tolist(), rows["hypothesis"].tolist(), truncation=True, max_length=128)
    records = pd.DataFrame({**encodings, "label": rows["label"].map(model.config.label2id).tolist()}).to_dict("records")
    arguments = transformers.TrainingArguments(
        directory, per_device_train_batch_size=32, num_train_epochs=1, learning_rate=5e-5, weight_decay=0.01,
        warmup_steps=0.06, bf16=True, train_sampling_strategy="group_by_length", optim="adamw_torch_fused",
        save_strategy="no", report_to="none", disable_tqdm=True, logging_nan_inf_filter=False,
    )  # fmt: skip
    timer = StepTimer()
    trainer = transformers.Trainer(
        model, arguments, train_dataset=records, processing_class=tokenizer, callbacks=[timer]
    )
    trainer.remove_callback(transformers.PrinterCallback)
    trainer.train()
    return timer.seconds


def load_translator(checkpoint):
    model = transformers.AutoModelForSeq2SeqLM.from_pretrained(checkpoint, dtype=torch.bfloat16)
    return model.cuda(), transformers.AutoTokenizer.from_pretrained(checkpoint)


def translate_sorted(model, tokenizer, batch_size, output_length, sentences):
    sentences = sorted(sentences, key=len, reverse=True)
    for start_index in range(0, len(sentences), batch_size):
        inputs = tokenizer(sentences[start_index : start_index + batch_size], padding=True, return_tensors="pt").to(
            "cuda"
        )
        output_ids = model.generate(**inputs, num_beams=BEAM_COUNT, max_new_tokens=output_length)
        tokenizer.batch_decode(output_ids.tolist(), skip_special_tokens=True)


def load_pipeline(checkpoint, dtype):
    model, tokenizer = load_classifier(checkpoint, dtype)
    classifier = transformers.pipeline("text-classification", model, tokenizer=tokenizer, device="cuda")
    return lambda pair: classifier({"text": pair[0], "text_pair": pair[1]})
