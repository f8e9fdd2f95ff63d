"""The `demo` command."""

from pathlib import Path
from typing import Any

from xnli_tta.commands.fit import fit
from xnli_tta.commands.tta_test import tta_test
from xnli_tta.evaluation.schema import EvaluationResults
from xnli_tta.options import FitData, ModelOptions, OptimizerOptions, TtaData
lazy from xnli_tta.data.sources import SAMPLE_DIRECTORY


def demo(
    checkpoint: str = "MoritzLaurer/mDeBERTa-v3-base-mnli-xnli",
    trainer: dict[str, Any] | None = None,
    out: str = "runs/demo",
    overwrite: bool = False,
) -> EvaluationResults | None:
    """Fine-tune a published model for a few steps on a packaged sample, then test it with packaged views.

    Args:
        checkpoint: The multilingual NLI model to fine-tune.
        trainer: Any option of Lightning's Trainer. The demo uses one device.
        out: The output directory.
        overwrite: Replace an existing demo run in the output directory.

    Returns:
        The content of results.json.
    """
    trainer = (trainer or {}) | {"devices": 1}
    fit_directory = fit(
        # The embeddings are two thirds of the parameters, and frozen parameters need no optimiser state.
        ModelOptions(name=checkpoint, freeze_embeddings=True),
        FitData(
            train=str(SAMPLE_DIRECTORY / "train.csv"), validation=str(SAMPLE_DIRECTORY / "validation.csv"), batch_size=8
        ),
        OptimizerOptions(lr=1e-5),
        trainer={"max_epochs": 1} | trainer,
        out=str(Path(out, "fit")),
        overwrite=overwrite,
    )
    return tta_test(
        checkpoint=str(fit_directory),
        data=TtaData(test=str(SAMPLE_DIRECTORY / "test.csv")),
        translations=[str(SAMPLE_DIRECTORY / "translations.csv")],
        trainer=trainer,
        out=str(Path(out, "tta-test")),
        overwrite=overwrite,
    )
