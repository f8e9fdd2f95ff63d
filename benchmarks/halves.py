"""Write the XNLI rows that experts and --adaptive are measured on.

    python benchmarks/halves.py DATA OUT

OUT/validation.parquet and OUT/test.parquet each contain 500 random premises of XNLI test, in sw, ur and fr.
"""

import sys
from pathlib import Path

import numpy as np
import pandas as pd

if __name__ == "__main__":
    data_directory, output_directory = map(Path, sys.argv[1:])
    rows = pd.read_parquet(data_directory / "xnli/test.parquet").query("language in ['sw', 'ur', 'fr']")
    premise_ids = rows["id"] // 3
    sampled_ids = np.random.default_rng(0).permutation(premise_ids.unique())[:1000]
    output_directory.mkdir(parents=True, exist_ok=True)
    for split, split_ids in zip(("validation", "test"), np.split(sampled_ids, 2), strict=True):
        rows[premise_ids.isin(split_ids)].to_parquet(output_directory / f"{split}.parquet", index=False)
