"""The fused encoder's dropout."""

import pytest
import torch

from xnli_tta.model.dropout import apply_dropout


@pytest.mark.parametrize("row_count", [1001, 30_001])  # 30_001 exceeds the longest precomputed mask
def test_dropout_zeroes_the_expected_fraction_and_preserves_the_mean(row_count):
    torch.manual_seed(0)
    outputs = apply_dropout(torch.ones(row_count, 333), 0.1)
    assert (outputs == 0).float().mean().item() == pytest.approx(0.1, abs=0.003)
    assert outputs.mean().item() == pytest.approx(1, abs=0.003)


def test_dropout_masks_are_uncorrelated_and_determined_by_the_seed():
    torch.manual_seed(0)
    masks = torch.stack([apply_dropout(torch.ones(100_000), 0.1) for _ in range(20)])
    torch.testing.assert_close(torch.corrcoef(masks), torch.eye(20), atol=0.015, rtol=0)
    torch.manual_seed(0)
    assert apply_dropout(torch.ones(100_000), 0.1).equal(masks[0])
