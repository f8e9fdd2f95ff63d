"""Training only the embedding rows of the tokens that occur in the training data."""

from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn

from xnli_tta.model.families import get_vocabulary_size


class EmbeddingSubset(nn.Module):
    """A trainable copy of the rows `token_ids` of `embedding_table`, which replaces its output in training mode.

    The result is unchanged, as Adam never updates a row that has had no gradient. Such rows are often half of a
    multilingual model's weights.
    """

    token_ids: Tensor
    subset_indices: Tensor  # [vocabulary]: each token's row in `weight`

    def __init__(self, embedding_table: nn.Embedding, token_ids: np.ndarray) -> None:
        super().__init__()
        self.register_buffer("token_ids", torch.from_numpy(token_ids).long(), persistent=False)
        subset_indices = torch.searchsorted(self.token_ids, torch.arange(len(embedding_table.weight)))
        self.register_buffer("subset_indices", subset_indices, persistent=False)
        self.weight = nn.Parameter(embedding_table.weight.detach().cpu()[self.token_ids])
        embedding_table.requires_grad_(False)
        # A deep copy of the classifier would copy a bound method's instance, but shares a function.
        self.hook = embedding_table.register_forward_hook(lambda *arguments: self._replace_output(*arguments))

    def _replace_output(self, embedding_table: nn.Module, arguments: Any, output: Tensor) -> Tensor:
        if not embedding_table.training:
            return output
        return F.embedding(self.subset_indices[arguments[0]], self.weight)

    @staticmethod
    def supports_model(model: Any) -> bool:
        """Return True if the input embeddings are a trainable nn.Embedding that is not tied to another layer."""
        if get_vocabulary_size(model.config) is None:
            return False
        embedding_table = model.get_input_embeddings()
        reference_count = sum(
            weight is embedding_table.weight for _, weight in model.named_parameters(remove_duplicate=False)
        )
        return type(embedding_table) is nn.Embedding and embedding_table.weight.requires_grad and reference_count == 1

    @torch.no_grad()
    def update_table(self, embedding_table: nn.Embedding) -> None:
        embedding_table.weight[self.token_ids] = self.weight
