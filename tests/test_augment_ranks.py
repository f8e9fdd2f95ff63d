"""`fit --augment` on several ranks, simulated with threads."""

import threading
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import pandas as pd
import toy

from xnli_tta.options import AugmentOptions, FitData
from xnli_tta.training.augment import Augmenter
from xnli_tta.training.augment_blocks import compute_shared_blocks
from xnli_tta.training.splits import TrainingSets
from xnli_tta.translation.translator import Translator


def test_ranks_compute_different_blocks_concurrently_and_share_all_results():
    barrier = threading.Barrier(2, timeout=30)  # passes only if two blocks run concurrently
    computed_keys = []

    def compute_block(key):
        barrier.wait()
        computed_keys.append(key)
        return [key]

    blocks = {key: partial(compute_block, key) for key in "abcd"}
    with ThreadPoolExecutor(2) as executor:
        results = list(executor.map(compute_shared_blocks, [blocks, blocks]))
    assert results == [{key: [key] for key in blocks}] * 2
    assert sorted(computed_keys) == list(blocks)


def test_every_rank_returns_the_rows_of_a_single_process(tmp_path, monkeypatch):
    monkeypatch.setattr("xnli_tta.training.augment.BLOCK_ROW_COUNT", 10)
    splits = TrainingSets.from_options(
        FitData(train=toy.write_csv(tmp_path / "train.csv", toy.generate_english_rows(60)))
    ).create_splits(0)

    def augment_rows(**rank_options):
        augmenter = Augmenter(
            AugmentOptions(round_trips=2, pivots="de,fr"), Translator("services:append_pivot_marker"), 0
        )
        return augmenter.augment_splits(splits, "cpu", 0, True, **rank_options).train

    expected = augment_rows()
    pd.testing.assert_frame_equal(augment_rows(world_size=2, is_launcher=True), expected)
    next(tmp_path.rglob("*.json.gz")).write_bytes(b"corrupt")
    pd.testing.assert_frame_equal(augment_rows(world_size=2), expected)
