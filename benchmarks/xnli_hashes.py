"""Write src/xnli_tta/data/xnli_hashes.parquet, by which XNLI's rows are recognised in any file.

    python benchmarks/xnli_hashes.py DATA

DATA contains xnli/validation.parquet and xnli/test.parquet. The output has 40 bits of each row's hash, and no text.
"""

import sys
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from xnli_tta.data.examples import read_examples
from xnli_tta.data.overlap import XNLI_HASH_SHIFT, XNLI_HASHES, hash_rows

if __name__ == "__main__":
    tables = []
    for split in ("validation", "test"):
        examples = read_examples(Path(sys.argv[1], f"xnli/{split}.parquet"))
        hashes = np.unique(hash_rows(examples) >> XNLI_HASH_SHIFT)
        tables.append(pa.table({"split": [split] * len(hashes), "hash": hashes}))
    pq.write_table(
        pa.concat_tables(tables), XNLI_HASHES, use_dictionary=["split"], column_encoding={"hash": "DELTA_BINARY_PACKED"}
    )
