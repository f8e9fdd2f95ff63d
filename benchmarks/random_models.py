"""Models of the real architectures with random weights, and synthetic text, for benchmarks that download nothing."""

import io
import json
import string

import numpy as np
import pandas as pd
import sentencepiece
import torch
import transformers

CLASSES = ["entailment", "neutral", "contradiction"]
MBERT_VOCABULARY_SIZE = 119_547
MARIAN_VOCABULARY_SIZE = 59_514  # the vocabulary size of opus-mt-fr-en
MEDIAN_MARGIN = 1.0  # between the two highest logits


def generate_pairs(row_count, seed):
    """Return pairs of random words with about XNLI's lengths in tokens. As in XNLI, a premise has three hypotheses."""
    generator = np.random.default_rng(0)
    words = np.array(["".join(generator.choice(list(string.ascii_lowercase), 5)) for _ in range(20_000)])
    generator = np.random.default_rng(seed)
    premises, hypotheses = (
        [" ".join(words[generator.integers(len(words), size=2 + int(length))]) for length in lengths]
        for lengths in (generator.gamma(4, 8, row_count // 3 + 1), generator.gamma(6, 2.5, row_count))
    )
    labels = generator.choice(CLASSES, row_count)
    return pd.DataFrame({"premise": np.repeat(premises, 3)[:row_count], "hypothesis": hypotheses, "label": labels})


def build_word_tokenizer(sentences):
    words = sorted({word for sentence in sentences for word in sentence.split()})
    tokens = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", *words][:MBERT_VOCABULARY_SIZE]
    return transformers.BertTokenizer(vocab={token: index for index, token in enumerate(tokens)}, model_max_length=512)


@torch.no_grad()
def save_random_mbert(directory, tokenizer, sample, device):
    """Scale the output layer on `sample` to a trained model's margins, which determine how many rows are rescored."""
    torch.manual_seed(0)
    label_mappings = {
        "id2label": dict(enumerate(CLASSES)),
        "label2id": {name: index for index, name in enumerate(CLASSES)},
    }
    config = transformers.BertConfig(vocab_size=MBERT_VOCABULARY_SIZE, initializer_range=0.04, **label_mappings)
    with torch.device(device):
        model = transformers.BertForSequenceClassification(config).eval()
    text_columns = sample["premise"].tolist(), sample["hypothesis"].tolist()
    logits = model(**tokenizer(*text_columns, padding=True, truncation=True, return_tensors="pt").to(device)).logits
    scale = MEDIAN_MARGIN / (logits - logits.mean(0)).topk(2).values.diff().abs().median()
    model.classifier.weight *= scale
    model.classifier.bias.sub_(logits.mean(0)).mul_(scale)
    model.save_pretrained(directory)
    tokenizer.save_pretrained(directory)
    return str(directory)


def save_random_marian(directory, sentences):
    """Save a random Marian model that never emits the end token, with a tokenizer trained on `sentences`."""
    directory.mkdir()
    model_buffer = io.BytesIO()
    sentencepiece.SentencePieceTrainer.train(
        sentence_iterator=iter(sentences),
        model_writer=model_buffer,
        vocab_size=8000,
        hard_vocab_limit=False,
        minloglevel=2,
    )
    (model_path := directory / "pieces.spm").write_bytes(model_buffer.getvalue())
    processor = sentencepiece.SentencePieceProcessor(model_file=str(model_path))
    pieces = ["</s>", "<unk>", *(processor.id_to_piece(index) for index in range(3, len(processor)))]
    pieces += [f"▁unused{index}" for index in range(MARIAN_VOCABULARY_SIZE - len(pieces) - 1)]
    pieces.append("<pad>")
    (directory / "vocab.json").write_text(json.dumps({piece: index for index, piece in enumerate(pieces)}))
    tokenizer_paths = str(model_path), str(model_path), str(directory / "vocab.json")
    transformers.MarianTokenizer(*tokenizer_paths, source_lang="fr", target_lang="en").save_pretrained(directory)
    dimensions = {"layers": 6, "attention_heads": 8, "ffn_dim": 2048}
    config = transformers.MarianConfig(
        vocab_size=MARIAN_VOCABULARY_SIZE,
        d_model=512,
        max_position_embeddings=512,
        activation_function="swish",
        pad_token_id=MARIAN_VOCABULARY_SIZE - 1,
        decoder_start_token_id=MARIAN_VOCABULARY_SIZE - 1,
        eos_token_id=0,
        **{f"{module}_{name}": size for module in ("encoder", "decoder") for name, size in dimensions.items()},
    )
    torch.manual_seed(0)
    model = transformers.MarianMTModel(config)
    model.final_logits_bias[0, 0] = -100
    model.save_pretrained(directory)
    return str(directory)
