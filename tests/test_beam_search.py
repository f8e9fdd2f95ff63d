"""The torch engine's beam search equals transformers' `generate`."""

import pytest
import torch
import toy
import transformers

from xnli_tta.errors import InputError
from xnli_tta.translation import torch_engine
from xnli_tta.translation.beam_search import SearchOptions, find_top_tokens, search_beams

PAD_ID, END_ID, VOCABULARY_SIZE = 0, 3, 16
BART_SIZES = {"d_model": 32, "encoder_layers": 2, "decoder_layers": 2, "encoder_ffn_dim": 32, "decoder_ffn_dim": 32}
BART_SIZES |= {"encoder_attention_heads": 2, "decoder_attention_heads": 2, "init_std": 0.3}
SIZES = {"marian": BART_SIZES, "m2m_100": BART_SIZES, "t5": {"d_model": 32, "d_kv": 8, "d_ff": 32, "num_layers": 2}}


def build_translation_model(family):
    torch.manual_seed(1)
    special_token_ids = {"pad_token_id": PAD_ID, "eos_token_id": END_ID, "decoder_start_token_id": 2, "bos_token_id": 2}
    config = transformers.AutoConfig.for_model(family, vocab_size=VOCABULARY_SIZE, **special_token_ids, **SIZES[family])
    model = transformers.AutoModelForSeq2SeqLM.from_config(config).eval()
    model.generation_config = transformers.GenerationConfig(**special_token_ids, suppress_tokens=[PAD_ID])
    # Random weights repeat one token. This output layer ends hypotheses at varied lengths.
    model.lm_head = torch.nn.Linear(32, VOCABULARY_SIZE)
    torch.nn.init.normal_(model.lm_head.weight, std=2.0 if family == "t5" else 0.4)
    model.lm_head.bias.data[END_ID] = 2.5
    return model


def compare_with_generate(model, beam_count, prefix):
    input_ids = torch.randint(4, VOCABULARY_SIZE, (24, 7), device=model.device)
    attention_mask = (torch.arange(7) <= torch.arange(24)[:, None] % 7).long().to(model.device)
    input_ids *= attention_mask
    actual = search_beams(
        model, input_ids, attention_mask, SearchOptions(prefix, END_ID, PAD_ID, beam_count, 10)
    ).flatten(0, 1)
    expected = model.generate(
        input_ids,
        attention_mask=attention_mask,
        decoder_input_ids=torch.tensor([prefix] * 24, device=model.device),
        num_beams=beam_count,
        num_return_sequences=beam_count,
        max_new_tokens=10,
    )
    generated_ids = expected[:, len(prefix) :].tolist()
    expected = [row[: row.index(END_ID) + 1] if END_ID in row else row for row in generated_ids]
    assert beam_count == 1 or len({len(row) for row in expected}) > 1
    assert [row[row != PAD_ID].tolist() for row in actual] == expected


@pytest.mark.parametrize("family", SIZES)
@pytest.mark.parametrize(("beam_count", "prefix"), [(1, [2]), (4, [2]), (3, [2, 5])])
def test_hypotheses_equal_generate(family, beam_count, prefix):
    compare_with_generate(build_translation_model(family), beam_count, prefix)


@pytest.mark.parametrize("vocabulary_size", [100, 2048, 3001])
def test_blockwise_top_tokens_equal_topk(vocabulary_size):
    scores = torch.randn(9, vocabulary_size, generator=torch.Generator().manual_seed(0))
    scores[0, -3:] += 9
    torch.testing.assert_close(tuple(find_top_tokens(scores, 8)), tuple(scores.topk(8)))


@pytest.mark.parametrize("max_batch_size", [3, 0])
def test_out_of_memory_halves_the_batch_until_one_sentence_fails(monkeypatch, max_batch_size):
    tokenizer = toy.build_tiny_tokenizer("bert")
    tokenizer.eos_token = "[SEP]"
    engine = torch_engine.TorchEngine(build_translation_model("marian"), tokenizer)
    batch = [toy.WORDS[start % 4 : 5 + start % 5] for start in range(11)]
    expected = engine.translate_tokens(batch, [], 2, 8)

    def search_with_limited_memory(model, input_ids, *arguments):
        if len(input_ids) > max_batch_size:
            raise torch.OutOfMemoryError
        return search_beams(model, input_ids, *arguments)

    monkeypatch.setattr(torch_engine, "search_beams", search_with_limited_memory)
    if max_batch_size:
        assert engine.translate_tokens(batch, [], 2, 8) == expected
    else:
        with pytest.raises(InputError, match=r"too little memory.*--mt\.beams"):
            engine.translate_tokens(batch, [], 2, 8)
