"""Built-in and custom classification heads."""

from copy import deepcopy
from pathlib import Path

import numpy as np
import pytest
import torch
import toy
from fitting import TEST_PAIRS, compute_test_accuracy, fit_rows

from xnli_tta.model.classifier import Classifier
from xnli_tta.model.heads import Head

HEAD_BY_FAMILY = {
    "bert": "bilstm",
    "distilbert": "cnn",
    "albert": "cls",
    "roberta": "cls",
    "xlm-roberta": "mean",
    "deberta-v2": "bilstm",
}


@pytest.mark.parametrize("family", HEAD_BY_FAMILY)
def test_built_in_head_on_the_first_state_equals_transformers(family):
    classifier = Classifier.load(toy.save_tiny_model(Path(family), family, toy.CLASSES))
    inputs = classifier.tokenize_texts(TEST_PAIRS).pad_rows(np.arange(len(TEST_PAIRS)))
    actual = classifier.classify_states(*classifier.encode_inputs(inputs))
    torch.testing.assert_close(actual, classifier.model(**inputs).logits, atol=1e-4, rtol=0)


@pytest.mark.parametrize(("family", "head"), HEAD_BY_FAMILY.items())
def test_head_learns_and_reloads(family, head):
    model_options = {"head": head, "batch_norm": head == "bilstm", "gradient_checkpointing": family != "albert"}
    fit_rows(toy.save_tiny_model(Path(family), family), 900, model=model_options)
    assert compute_test_accuracy("out") > 0.9
    assert compute_test_accuracy("out/last.ckpt") > 0.9
    assert Path("out/model/config.json").exists() == (head == "cls")


@pytest.mark.parametrize("training", [False, True])
@pytest.mark.parametrize("head_name", ["mean", "bilstm", "cnn"])
def test_head_is_independent_of_padding_and_batch(head_name, training):
    torch.manual_seed(0)
    head = Head(head_name, 16, 3, batch_norm=True).train(training)
    head.dropout.p = 0
    initial_state = deepcopy(head.state_dict())
    states = torch.randn(4, 9, 16)
    lengths = [9, 1, 4, 6]
    batch_logits = head(states, torch.arange(9) < torch.tensor(lengths)[:, None])
    for row_index, length in enumerate(lengths):
        head.load_state_dict(initial_state)
        row_logits = head(states[row_index : row_index + 1, :length], torch.ones(1, length, dtype=torch.bool))
        torch.testing.assert_close(row_logits[0], batch_logits[row_index])


def test_bilstm_head_uses_the_stored_key_names():
    module_names = {key.rpartition(".")[0] for key in Head("bilstm", 16, 3).state_dict()}
    assert module_names == {"pool.ahead", "pool.back", "out"}
