"""Loading a classifier, and the equivalence of its forward pass with transformers'."""

import json
import os
from pathlib import Path

import numpy as np
import pytest
import torch
import toy
import transformers
from safetensors.torch import load_file, save_file

from xnli_tta.errors import InputError
from xnli_tta.model.checkpoints import find_checkpoint
from xnli_tta.model.classifier import Classifier
from xnli_tta.model.encoder import has_fast_path
from xnli_tta.model.scoring import Scorer

PAIRS = [(row["premise"], row["hypothesis"]) for row in toy.generate_english_rows(45)]
FUSED_FAMILIES = ["bert", "roberta", "xlm-roberta"]


def load_tiny_classifier(family="bert", **config):
    classifier = Classifier.load(toy.save_tiny_model(Path(family), family, toy.CLASSES, **config))
    for name, weight in classifier.named_parameters():
        if name.endswith("bias"):  # biases are initialised to zero, which would mask an omitted bias term
            torch.nn.init.normal_(weight, std=0.05)
    return classifier


def compute_transformers_logits(classifier, pairs):
    premises, hypotheses = zip(*pairs, strict=True)
    inputs = classifier.tokenizer(premises, hypotheses, padding=True, return_tensors="pt")
    return classifier.model(**inputs).logits


@pytest.mark.parametrize("family", [*FUSED_FAMILIES, "distilbert", "deberta-v2"])
@pytest.mark.parametrize(("dtype", "tolerance"), [(torch.float32, 1e-4), (torch.bfloat16, 0.08)])
def test_scores_equal_transformers(family, dtype, tolerance):
    classifier = load_tiny_classifier(family)
    assert has_fast_path(classifier.model) == (family in FUSED_FAMILIES)
    pairs = [*PAIRS, *PAIRS[:5]]
    expected = compute_transformers_logits(classifier, pairs).detach().numpy()
    assert np.ptp(expected, axis=0).max() > 3 * tolerance  # so that an incorrect row order fails the comparison
    np.testing.assert_allclose(
        Scorer(classifier, dtype, token_budget=100).score_texts(pairs).logits, expected, atol=tolerance
    )


def test_scores_equal_transformers_without_onednn(monkeypatch):
    """Without oneDNN, the CPU runs the same projections as a GPU."""
    monkeypatch.setattr(torch.backends.mkldnn, "is_available", lambda: False)
    classifier = load_tiny_classifier()
    expected = compute_transformers_logits(classifier, PAIRS).detach()
    np.testing.assert_allclose(Scorer(classifier, torch.float32).score_texts(PAIRS).logits, expected, atol=1e-4)


@pytest.mark.parametrize("family", FUSED_FAMILIES)
@pytest.mark.parametrize("min_density", [0, 1], ids=["padded", "packed"])
def test_gradients_equal_transformers(family, min_density, monkeypatch):
    monkeypatch.setattr("xnli_tta.model.layouts.MIN_DENSITY_FOR_PADDING", min_density)
    classifier = load_tiny_classifier(family)
    parameters = list(classifier.parameters())
    actual_logits = classifier(classifier.tokenize_texts(PAIRS).pad_rows(np.arange(len(PAIRS))))
    expected_logits = compute_transformers_logits(classifier, PAIRS)
    actual = torch.autograd.grad(actual_logits.square().mean(), parameters)
    expected = torch.autograd.grad(expected_logits.square().mean(), parameters)
    torch.testing.assert_close(actual, expected, atol=1e-4, rtol=1e-3)


def test_unsupported_activation_falls_back_to_transformers():
    classifier = load_tiny_classifier(hidden_act="relu")
    expected = compute_transformers_logits(classifier, PAIRS).detach()
    np.testing.assert_allclose(Scorer(classifier, torch.float32).score_texts(PAIRS).logits, expected, atol=1e-4)


@pytest.mark.parametrize(("family", "max_length"), [("bert", 64), ("xlm-roberta", 62)])
def test_texts_are_truncated_only_at_the_model_limit(family, max_length):
    classifier = load_tiny_classifier(family)
    texts = [(" ".join(["cat"] * word_count),) for word_count in (max_length - 2, max_length - 1, 900)]
    assert classifier.tokenize_texts(texts).lengths.tolist() == [max_length] * 3
    assert Scorer(classifier, torch.float32).score_texts(texts).truncated_mask.tolist() == [False, True, True]


@pytest.mark.parametrize(("family", "text"), [("bert", "cat [SEP] [CLS] dog"), ("xlm-roberta", "cat </s> <s> dog")])
def test_special_tokens_in_a_text_are_not_parsed(family, text):
    classifier = load_tiny_classifier(family)
    token_ids = classifier.tokenize_texts([(text,)]).columns["input_ids"].tolist()
    assert token_ids.count(classifier.tokenizer.sep_token_id) == token_ids.count(classifier.tokenizer.cls_token_id) == 1


def test_batches_contain_every_row_once_within_the_token_budget():
    tokens = load_tiny_classifier().tokenize_texts(
        [("cat " * length,) for length in np.random.default_rng(0).integers(1, 60, 300)]
    )
    batches = list(tokens.iterate_batches(200))
    assert sorted(np.concatenate(batches)) == list(range(300))
    assert max(tokens.pad_rows(row_indices)["input_ids"].numel() for row_indices in batches) <= 200


def test_float16_checkpoints_load_as_float32():
    assert {weight.dtype for weight in load_tiny_classifier(dtype=torch.float16).parameters()} == {torch.float32}


def test_head_is_reused_for_the_same_classes_in_any_order_and_case():
    model_directory = toy.save_tiny_model(Path("model"), classes=[name.upper() for name in reversed(toy.CLASSES)])
    saved_model = transformers.AutoModelForSequenceClassification.from_pretrained(model_directory)
    classifier = Classifier.for_training(model_directory, toy.CLASSES)
    assert classifier.classes == toy.CLASSES[::-1]
    assert torch.equal(classifier.model.classifier.weight, saved_model.classifier.weight)


@pytest.mark.parametrize("classes", [["x", "y", "z"], ["x", "y"]])
def test_only_the_head_is_reinitialised_for_different_classes(classes):
    model_directory = toy.save_tiny_model(Path("model"), classes=toy.CLASSES)
    saved_model = transformers.AutoModelForSequenceClassification.from_pretrained(model_directory)
    model = Classifier.for_training(model_directory, classes).model
    assert model.classifier.out_features == len(classes)
    assert not torch.equal(model.classifier.weight, saved_model.classifier.weight[: len(classes)])
    assert torch.equal(model.bert.pooler.dense.weight, saved_model.bert.pooler.dense.weight)


def test_classes_are_ordered_by_numeric_id():
    id2label = {str(index): f"class_{index}" for index in range(12)}
    Path("model").mkdir()
    Path("model/config.json").write_text(json.dumps({"id2label": id2label}, sort_keys=True))
    assert find_checkpoint("model").classes == list(id2label.values())


def test_encoder_without_a_head_is_rejected(encoder):
    with pytest.raises(InputError, match="no trained classifier"):
        Classifier.load(encoder)


def test_model_without_tokenizer_files_is_rejected():
    model_directory = Path(toy.save_tiny_model(Path("model"), classes=toy.CLASSES))
    for path in model_directory.glob("tokenizer*"):
        path.unlink()
    with pytest.raises(InputError, match="tokenizer"):
        Classifier.load(model_directory)


def test_encoder_with_missing_weights_is_rejected_for_training():
    path = Path(toy.save_tiny_model(Path("renamed")), "model.safetensors")
    save_file({f"backbone.{name}": weight.clone() for name, weight in load_file(path).items()}, path)
    with pytest.raises(InputError, match="of its encoder's weights"):
        Classifier.for_training("renamed", toy.CLASSES)


class PicklePayload:
    """A payload that creates the directory `executed` when it is unpickled."""

    def __reduce__(self):
        return os.mkdir, ("executed",)


def test_pickled_code_in_a_ckpt_is_not_executed():
    torch.save({"xnli_tta": PicklePayload()}, "http.ckpt")
    with pytest.raises(InputError, match="more than weights"):
        find_checkpoint("http.ckpt")
    assert not Path("executed").exists()


def compute_reference_attention(query, key, value, query_offsets, key_offsets, max_query_length, max_key_length):
    """Compute the reference result of `varlen_attn` for tensors of shape [tokens, heads, head dimension]."""
    lengths = query_offsets.diff().tolist()
    assert torch.equal(query_offsets, key_offsets)
    assert max(lengths) == max_query_length == max_key_length
    sequences = zip(*(tensor.transpose(0, 1).split(lengths, dim=1) for tensor in (query, key, value)), strict=True)
    outputs = [torch.nn.functional.scaled_dot_product_attention(*sequence) for sequence in sequences]
    return torch.cat(outputs, dim=1).transpose(0, 1)


@pytest.mark.parametrize("family", FUSED_FAMILIES)
def test_variable_length_layout_equals_transformers(family, monkeypatch):
    monkeypatch.setattr("xnli_tta.model.layouts.varlen_attn", compute_reference_attention)
    classifier = load_tiny_classifier(family)
    inputs = classifier.tokenize_texts(PAIRS).pack_rows(np.arange(len(PAIRS)))
    assert len(inputs["token_indices"]) < inputs["input_ids"].numel()
    with torch.no_grad():
        torch.testing.assert_close(
            classifier(inputs), compute_transformers_logits(classifier, PAIRS), atol=1e-4, rtol=0
        )


def test_batches_have_uniform_length_if_padding_is_not_allowed():
    tokens = load_tiny_classifier().tokenize_texts([("cat " * length,) for length in [3, 9, 3, 4, 9]])
    assert [row_indices.tolist() for row_indices in tokens.iterate_batches(200, allow_padding=False)] == [
        [1, 4],
        [3],
        [0, 2],
    ]
