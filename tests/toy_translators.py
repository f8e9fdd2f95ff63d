"""Tiny translation models of the real architectures and tokenizer classes, trained on a toy language.

Each language has six one-letter words. Spanish reuses the French spellings with different meanings, so an incorrect
source token, target token or route produces an incorrect translation. Training uses each tokenizer's language tokens.
"""

import io
import itertools
import json
import os
from pathlib import Path

import sentencepiece
import torch
import transformers

WORDS = {"en": "abcdef", "fr": "ghijkl", "es": "hijklg", "de": "mnopqr", "pt": "stuvwx", "th": "กขคงจฉ"}
LETTERS = sorted(set("".join(WORDS.values())))
LANGUAGE_NAMES = {"en": "English", "fr": "French", "es": "Spanish", "de": "German"}
NLLB_CODES = {"en": "eng_Latn", "fr": "fra_Latn", "es": "spa_Latn", "de": "deu_Latn"}
LANGUAGE_PAIRS = [("fr", "en"), ("es", "en"), ("fr", "de"), ("en", "de")]
MODEL_OPTIONS = {"d_model": 48, "encoder_layers": 1, "decoder_layers": 1, "encoder_ffn_dim": 96, "decoder_ffn_dim": 96}
MODEL_OPTIONS |= {"encoder_attention_heads": 4, "decoder_attention_heads": 4, "dropout": 0.0, "scale_embedding": True}


def list_sentences(language):
    return [" ".join(words) for words in itertools.permutations(WORDS[language], 2)]


def train_sentencepiece(directory):
    model_buffer = io.BytesIO()
    sentencepiece.SentencePieceTrainer.train(
        sentence_iterator=iter([" ".join(LETTERS)] * 9),
        model_writer=model_buffer,
        model_type="word",
        vocab_size=len(LETTERS) + 3,
        character_coverage=1.0,
        minloglevel=2,
    )
    directory.mkdir(parents=True)
    (directory / "source.spm").write_bytes(model_buffer.getvalue())
    return str(directory / "source.spm")


def build_vocabulary(leading_tokens, trailing_tokens=()):
    tokens = [*leading_tokens, *(f"▁{letter}" for letter in LETTERS), *trailing_tokens]
    return {token: index for index, token in enumerate(tokens)}


def train_model(directory, tokenizer, config, encodings, forced_token_count=0, zero_padding=False):
    torch.manual_seed(0)
    model = transformers.AutoModelForSeq2SeqLM.from_config(config).train()
    batch = {
        name: torch.tensor([row for encoding in encodings for row in encoding[name]])
        for name in ("input_ids", "labels")
    }
    optimizer = torch.optim.Adam(model.parameters(), lr=5e-3)
    for step in range(1500):
        optimizer.param_groups[0]["lr"] = 5e-3 if step < 600 else 1e-3
        if zero_padding:  # as in the published Marian models, whose decoder starts from a zero vector
            model.get_input_embeddings().weight.data[config.pad_token_id] = 0
        logits = model(**batch).logits[:, forced_token_count:]
        loss = torch.nn.functional.cross_entropy(
            logits.flatten(0, 1), batch["labels"][:, forced_token_count:].flatten()
        )
        if loss < 0.01:
            break
        loss.backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        optimizer.zero_grad()
    else:
        raise AssertionError(f"{directory} did not converge: loss is at least 0.01 after 1500 steps")
    model.save_pretrained(directory)
    tokenizer.save_pretrained(directory)
    return str(directory)


def train_marian(directory, source, target_tokens):
    """Train a Marian model. `target_tokens` maps each target language to its token (empty if single-target)."""
    sentencepiece_path = train_sentencepiece(directory)
    vocabulary = build_vocabulary(["</s>", "<unk>", *filter(None, target_tokens.values())], ["<pad>"])
    (directory / "vocab.json").write_text(json.dumps(vocabulary))
    language_options = {
        "source_lang": source,
        "target_lang": "mul" if len(target_tokens) > 1 else next(iter(target_tokens)),
    }
    tokenizer = transformers.MarianTokenizer(
        sentencepiece_path, sentencepiece_path, str(directory / "vocab.json"), **language_options
    )
    special_token_ids = {
        "pad_token_id": vocabulary["<pad>"],
        "decoder_start_token_id": vocabulary["<pad>"],
        "eos_token_id": 0,
    }
    config = transformers.MarianConfig(
        vocab_size=len(vocabulary), max_position_embeddings=512, **special_token_ids, **MODEL_OPTIONS
    )
    encodings = [
        tokenizer([f"{token} {text}".strip() for text in list_sentences(source)], text_target=list_sentences(target))
        for target, token in target_tokens.items()
    ]
    return train_model(directory, tokenizer, config, encodings, zero_padding=True)


def train_many_to_many(directory, tokenizer, language_codes, vocab_size):
    encodings = []
    for source, target in LANGUAGE_PAIRS:
        tokenizer.src_lang = language_codes[source]
        tokenizer.tgt_lang = language_codes[target]
        encodings.append(tokenizer(list_sentences(source), text_target=list_sentences(target)))
    config = transformers.M2M100Config(vocab_size=vocab_size, encoder_layerdrop=0, decoder_layerdrop=0, **MODEL_OPTIONS)
    return train_model(
        directory, tokenizer, config, encodings, forced_token_count=1
    )  # the output's language token is never predicted


def train_nllb(directory):
    vocabulary = build_vocabulary(["<s>", "<pad>", "</s>", "<unk>", "▁", *LETTERS])
    merges = [("▁", letter) for letter in LETTERS]
    tokenizer = transformers.NllbTokenizer(vocabulary, merges, extra_special_tokens=list(NLLB_CODES.values()))
    return train_many_to_many(directory, tokenizer, NLLB_CODES, len(tokenizer))


def train_m2m100(directory):
    sentencepiece_path = train_sentencepiece(directory)
    vocabulary = build_vocabulary(["<s>", "<pad>", "</s>", "<unk>"])
    (directory / "vocab.json").write_text(json.dumps(vocabulary))
    tokenizer = transformers.M2M100Tokenizer(str(directory / "vocab.json"), sentencepiece_path)
    return train_many_to_many(directory, tokenizer, {code: code for code in LANGUAGE_NAMES}, len(vocabulary) + 100 + 8)


def train_flan_t5(directory):
    name_tokens = [f"▁{name}" for name in LANGUAGE_NAMES.values()]
    pieces = build_vocabulary(["<pad>", "</s>", "<unk>", "▁", ":", "▁translate", "▁to", *name_tokens])
    tokenizer = transformers.T5Tokenizer([(piece, -1.0) for piece in pieces], extra_ids=0)
    model_options = {"d_model": 48, "d_kv": 12, "d_ff": 96, "num_layers": 2, "num_heads": 4, "dropout_rate": 0.0}
    config = transformers.T5Config(
        vocab_size=len(tokenizer), feed_forward_proj="gated-gelu", decoder_start_token_id=0, **model_options
    )
    encodings = []
    for source, target in LANGUAGE_PAIRS:
        if "en" in (source, target):
            prompts = [
                f"translate {LANGUAGE_NAMES[source]} to {LANGUAGE_NAMES[target]}: {text}"
                for text in list_sentences(source)
            ]
            encodings.append(tokenizer(prompts, text_target=list_sentences(target)))
    return train_model(directory, tokenizer, config, encodings)


def create_hub_snapshot(name):
    """Register `name` in the hub client's cache, and return the path of its snapshot."""
    repository_directory = Path(os.environ["HF_HOME"], "hub", f"models--{name.replace('/', '--')}")
    (repository_directory / "refs").mkdir(parents=True)
    commit_hash = name.encode().hex()[-40:]
    (repository_directory / "refs/main").write_text(commit_hash)
    return repository_directory / "snapshots" / commit_hash
