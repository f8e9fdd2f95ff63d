"""Every model family matches transformers' unbatched logits, or is rejected with an error that names the cause."""

import json
from pathlib import Path

import numpy as np
import pytest
import torch
import toy
import transformers

from xnli_tta.commands.fit import fit
from xnli_tta.errors import InputError
from xnli_tta.model.checkpoints import find_checkpoint
from xnli_tta.model.classifier import Classifier
from xnli_tta.model.scoring import Scorer
from xnli_tta.options import FitData, ModelOptions

PAIRS = [(row["premise"], row["hypothesis"]) for row in toy.generate_english_rows(18)]
FAMILY_CONFIGS = {
    "gpt2 without a pad id": ("gpt2", {"pad_token_id": None}),
    "gpt2 with another pad id": ("gpt2", {"pad_token_id": 1}),
    "llama": ("llama", {"intermediate_size": 32}),
    "xlnet": ("xlnet", {"d_head": 16, "d_inner": 32}),
    "bloom": ("bloom", {}),
    "fnet": ("fnet", {"intermediate_size": 32}),
    "electra": ("electra", {"intermediate_size": 32}),
}


def save_family_model(name):
    family, overrides = FAMILY_CONFIGS[name]
    torch.manual_seed(0)
    tokenizer = toy.build_tiny_tokenizer("distilbert")
    tokenizer.padding_side = "left"
    options = {"vocab_size": len(tokenizer), "hidden_size": 32, "num_hidden_layers": 1, "num_attention_heads": 2}
    options |= {"initializer_range": 0.2, "pad_token_id": 0, "id2label": dict(enumerate(toy.CLASSES))}
    config = transformers.AutoConfig.for_model(family, **options | overrides)
    transformers.AutoModelForSequenceClassification.from_config(config).save_pretrained("model")
    tokenizer.save_pretrained("model")
    return "model"


def compute_unbatched_logits(directory, texts):
    model = transformers.AutoModelForSequenceClassification.from_pretrained(directory)
    tokenizer = transformers.AutoTokenizer.from_pretrained(directory)
    return torch.cat([model(**tokenizer(*text, return_tensors="pt")).logits for text in texts]).detach().numpy()


def fit_one_step(model_name, rows):
    data = FitData(train=toy.write_csv(Path("train.csv"), rows))
    return fit(ModelOptions(name=model_name), data, trainer=toy.TRAINER_OPTIONS | {"max_steps": 1}, out="fit")


@pytest.mark.parametrize("name", FAMILY_CONFIGS)
def test_scoring_and_padded_training_batches_match_unbatched_logits(name):
    classifier = Classifier.load(save_family_model(name))
    expected = compute_unbatched_logits("model", PAIRS)
    np.testing.assert_allclose(Scorer(classifier, torch.float32).score_texts(PAIRS).logits, expected, atol=1e-4)
    padded_inputs = classifier.tokenize_texts(PAIRS).pad_rows(np.arange(len(PAIRS)))
    np.testing.assert_allclose(classifier(padded_inputs).detach(), expected, atol=1e-4)


def test_token_head_ignores_padding_on_a_family_without_a_mask():
    classifier = Classifier.for_training(save_family_model("fnet"), toy.CLASSES, head="cnn")
    tokens = classifier.tokenize_texts(PAIRS)
    expected = torch.cat([classifier(tokens.pad_rows(np.array([row_index]))) for row_index in range(len(PAIRS))])
    torch.testing.assert_close(classifier(tokens.pad_rows(np.arange(len(PAIRS)))), expected, atol=1e-4, rtol=0)


@pytest.mark.parametrize("name", ["xlnet", "bloom"])
def test_model_without_a_length_limit_does_not_truncate(name):
    texts = [("cat " * 600 + "never",)]
    scored_texts = Scorer(Classifier.load(save_family_model(name)), torch.float32).score_texts(texts)
    np.testing.assert_allclose(scored_texts.logits, compute_unbatched_logits("model", texts), atol=1e-4)
    assert not scored_texts.truncated_mask.any()
    assert find_checkpoint("model").position_count > 600


def test_decoder_without_a_pad_id_trains_and_exports_a_null_pad_id():
    output_directory = fit_one_step(save_family_model("gpt2 without a pad id"), toy.generate_english_rows(30))
    assert json.loads((output_directory / "model/config.json").read_text())["pad_token_id"] is None


@pytest.fixture
def added_token_model_directory():
    directory = toy.save_tiny_model(Path("model"), classes=toy.CLASSES)
    tokenizer = transformers.AutoTokenizer.from_pretrained(directory)
    tokenizer.add_tokens(["zebra"])
    tokenizer.save_pretrained(directory)
    return directory


def test_token_without_an_embedding_is_rejected_only_where_it_occurs(added_token_model_directory):
    classifier = Classifier.load(added_token_model_directory)
    assert len(classifier.tokenize_texts(PAIRS)) == len(PAIRS)
    with pytest.raises(InputError, match=r"'zebra'.*embeddings for only 19 tokens"):
        classifier.tokenize_texts([("the zebra runs",)])


def test_fit_adds_missing_embeddings(added_token_model_directory):
    rows = [row | {"hypothesis": f"{row['hypothesis']} zebra"} for row in toy.generate_english_rows(30)]
    classifier = Classifier.load(fit_one_step(added_token_model_directory, rows))
    assert classifier.model.get_input_embeddings().num_embeddings == 20


def test_pair_is_rejected_by_a_model_with_one_token_type():
    classifier = Classifier.load(toy.save_tiny_model(Path("model"), classes=toy.CLASSES, type_vocab_size=1))
    with pytest.raises(InputError, match="type_vocab_size is 1"):
        classifier.tokenize_texts(PAIRS)


@pytest.mark.parametrize("problem_type", ["multi_label_classification", "regression"])
def test_head_without_a_softmax_is_rejected_until_retrained(problem_type):
    directory = toy.save_tiny_model(Path("model"), classes=toy.CLASSES, problem_type=problem_type)
    with pytest.raises(InputError, match=problem_type):
        Classifier.load(directory)
    Classifier.for_training(directory, toy.CLASSES).export_model(Path("exported"), 64)
    assert transformers.AutoConfig.from_pretrained("exported").problem_type == "single_label_classification"
