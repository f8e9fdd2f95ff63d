"""Simulated score tables with known posteriors."""

import uuid
from pathlib import Path

import numpy as np
import pandas as pd
import pyarrow as pa
from scipy.special import softmax

from xnli_tta.aggregate.scores import SCHEMA, ScoreTable


def simulate_table(
    row_count=300,
    separations=(0.3, 2.0),
    split="test",
    languages=("sw", "ur"),
    seed=0,
    shares=(1 / 3,) * 3,
    bias=0,
    model_priors=None,
):
    """Return calibrated scores: each view observes unit Gaussian noise plus its separation on the label's class.

    `bias` is then added to the logits of every view except `original`. Labels are drawn from `shares`, and the views
    assume `model_priors`, which are `shares` by default.
    """
    generator = np.random.default_rng(seed)
    class_count = len(shares)
    log_priors = np.log(shares if model_priors is None else model_priors)
    first_row_index = 0 if split == "test" else 10**7
    indices = np.arange(row_count)
    tables = []
    for language_index, language in enumerate(languages):
        labels = generator.choice(class_count, row_count, p=shares)
        label_mask = labels[:, None] == np.arange(class_count)
        row_indices = first_row_index + language_index * row_count + indices
        columns = {"split": split, "language": language, "id": indices.astype(str), "group": (indices // 3).astype(str)}
        columns |= {
            "label": [f"c{label}" for label in labels],
            "row": row_indices,
            "hash": row_indices.astype(np.uint64),
        }
        for view, separation in zip(["original", "en", "de", "fr"], separations, strict=False):
            observations = generator.normal(size=(row_count, class_count)) + separation * label_mask
            logits = separation * observations + log_priors
            if view != "original":
                logits = logits + bias
            logits = np.log(softmax(logits, axis=1) + 1e-30)
            tables.append(pd.DataFrame(columns | {"view": view, "logits": list(logits.astype(np.float32))}))
    table = pd.concat(tables, ignore_index=True).assign(seen=False, cut=False, int8=False)
    return table.assign(text=[["text"]] * len(table))


def write_score_table(*tables, directory=None, **settings):
    table = pd.concat(tables)
    languages = table["language"].unique()
    views = {
        view: {"languages": dict.fromkeys(languages, view), "sources": {}, "oracle": False, "text": view}
        | {"translations": dict.fromkeys(languages, 1), "passes": 1.0}
        for view in table["view"].unique()
        if view != "original"
    }
    metadata = {
        "labels": [f"c{index}" for index in range(len(table["logits"].iloc[0]))],
        "views": views,
        "settings": settings,
    }
    path = Path(directory or uuid.uuid4().hex, "scores.parquet")
    return ScoreTable.write(path, [pa.Table.from_pandas(table, SCHEMA)], metadata)
