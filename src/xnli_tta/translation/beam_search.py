"""Beam search over a transformers encoder-decoder, equivalent to `generate` but with less memory traffic.

It removes finished sentences from the batch, never reorders the cross-attention cache between the beams of a sentence,
and selects each beam's top-k tokens before adding the beam's score.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from transformers.modeling_outputs import BaseModelOutput

MIN_FINISHED_SHARE = 0.25  # the finished fraction of a batch that amortizes the cost of compacting the caches


@dataclass(frozen=True)
class SearchOptions:
    prefix: Sequence[int]  # the decoder's start token and any forced tokens
    end_id: int
    pad_id: int
    beam_count: int
    max_new_tokens: int


@dataclass
class Beams:
    scores: Tensor  # [sentences, beams], best first
    tokens: Tensor  # [sentences, beams, max_new_tokens], padded

    def select_beams(self, indices: Tensor) -> Beams:
        return Beams(self.scores.gather(1, indices), self.tokens.take_along_dim(indices[..., None], dim=1))

    def select_best(self, count: int) -> Beams:
        return self.select_beams(self.scores.topk(count).indices)

    def select_sentences(self, indices: Tensor) -> Beams:
        return Beams(self.scores[indices], self.tokens[indices])

    def merge_beams(self, other: Beams) -> Beams:
        merged_beams = Beams(torch.cat([self.scores, other.scores], 1), torch.cat([self.tokens, other.tokens], 1))
        return merged_beams.select_best(self.scores.shape[1])


class Decoder:
    """The model's state for each beam. Rows are ordered by sentence, then by beam."""

    def __init__(self, model: Any, input_ids: Tensor, attention_mask: Tensor) -> None:
        self.model = model
        self.attention_mask = attention_mask
        self.encoder_states = model.get_encoder()(input_ids=input_ids, attention_mask=attention_mask).last_hidden_state
        self.cache: Any = None

    def compute_logits(self, token_ids: Tensor) -> Tensor:
        output = self.model(
            encoder_outputs=BaseModelOutput(self.encoder_states),
            attention_mask=self.attention_mask,
            decoder_input_ids=token_ids,
            cache=self.cache,
            use_cache=True,
        )
        self.cache = output.cache
        return output.logits[:, -1]

    def select_rows(self, row_indices: Tensor) -> None:
        self.cache.self_attention_cache.reorder_cache(row_indices)
        if len(row_indices) != len(self.encoder_states):  # otherwise each row still belongs to the same sentence
            self.cache.cross_attention_cache.reorder_cache(row_indices)
            self.encoder_states = self.encoder_states[row_indices]
            self.attention_mask = self.attention_mask[row_indices]


def extend_beams(running_beams: Beams, logits: Tensor, step: int, options: SearchOptions) -> tuple[Beams, Tensor]:
    """Return the top continuations and their parent indices: two per beam, as one may be the end token."""
    sentence_count, beam_count = running_beams.scores.shape
    count = min(2 * options.beam_count, logits.shape[-1])
    log_probabilities = logits.log_softmax(-1, dtype=torch.float32)
    log_probabilities[:, options.pad_id] = -torch.inf
    token_scores, token_ids = find_top_tokens(log_probabilities, count)
    scores = running_beams.scores[..., None] + token_scores.view(sentence_count, beam_count, count)
    scores, indices = scores.flatten(1).topk(count)
    parent_indices = indices // count
    tokens = running_beams.select_beams(parent_indices).tokens
    tokens[..., step] = token_ids.view(sentence_count, -1).gather(1, indices)
    return Beams(scores, tokens), parent_indices


def find_top_tokens(scores: Tensor, count: int, block_size: int = 128) -> tuple[Tensor, Tensor]:
    """Return `scores.topk(count)`, searching only the blocks of `block_size` tokens with the highest maxima."""
    block_count = scores.shape[1] // block_size
    if block_count <= count:
        return scores.topk(count)
    block_indices = (
        scores[:, : block_count * block_size].unflatten(1, (block_count, block_size)).amax(-1).topk(count).indices
    )
    token_ids = (block_indices[..., None] * block_size + torch.arange(block_size, device=scores.device)).flatten(1)
    remaining_ids = torch.arange(block_count * block_size, scores.shape[1], device=scores.device)
    token_ids = torch.cat([token_ids, remaining_ids.expand(len(scores), -1)], 1)
    top_scores, indices = scores.gather(1, token_ids).topk(count)
    return top_scores, token_ids.gather(1, indices)


@torch.inference_mode()
def search_beams(model: Any, input_ids: Tensor, attention_mask: Tensor, options: SearchOptions) -> Tensor:
    """Return hypotheses [sentences, beams, max_new_tokens] without the prefix, best first by mean log-probability."""
    device, beam_count = input_ids.device, options.beam_count
    output_ids = input_ids.new_full((len(input_ids), beam_count, options.max_new_tokens), options.pad_id)
    sentence_indices = torch.arange(len(input_ids), device=device)
    finished_beams = Beams(torch.full(output_ids.shape[:2], -torch.inf, device=device), output_ids.clone())
    running_beams = Beams(torch.zeros(len(input_ids), 1, device=device), output_ids[:, :1].clone())
    is_done = torch.zeros(len(input_ids), dtype=torch.bool, device=device)
    decoder = Decoder(model, input_ids, attention_mask)
    token_ids = torch.tensor(options.prefix, device=device).expand(len(input_ids), -1)

    for step in range(options.max_new_tokens):
        candidates, parent_indices = extend_beams(running_beams, decoder.compute_logits(token_ids), step, options)
        is_last_step = step == options.max_new_tokens - 1
        has_ended = (candidates.tokens[..., step] == options.end_id) | is_last_step
        is_accepted = F.pad(has_ended[:, :beam_count], (0, has_ended.shape[1] - beam_count)) & ~is_done[:, None]
        mean_scores = (candidates.scores / (step + 1)).masked_fill(~is_accepted, -torch.inf)
        finished_beams = finished_beams.merge_beams(Beams(mean_scores, candidates.tokens))

        row_indices = (
            parent_indices + running_beams.scores.shape[1] * torch.arange(len(parent_indices), device=device)[:, None]
        )
        scores, indices = candidates.scores.masked_fill(has_ended, -torch.inf).topk(beam_count)
        running_beams = Beams(scores, candidates.select_beams(indices).tokens)
        row_indices = row_indices.gather(1, indices)
        is_done |= running_beams.scores[:, 0] / (step + 1) <= finished_beams.scores[:, -1]

        done_count = int(is_done.sum())
        if done_count == len(is_done):
            break
        if step and done_count >= MIN_FINISHED_SHARE * len(is_done):
            output_ids[sentence_indices] = finished_beams.tokens
            active_indices = (~is_done).nonzero()[:, 0]
            running_beams, finished_beams = (
                running_beams.select_sentences(active_indices),
                finished_beams.select_sentences(active_indices),
            )
            sentence_indices, is_done, row_indices = (
                sentence_indices[active_indices],
                is_done[active_indices],
                row_indices[active_indices],
            )
        decoder.select_rows(row_indices.flatten())
        token_ids = running_beams.tokens[..., step].reshape(-1, 1)
    output_ids[sentence_indices] = finished_beams.tokens
    return output_ids
