"""Cross-lingual text classification with test-time augmentation by translation."""

import logging

from xnli_tta.errors import InputError, TranslatorError
lazy from xnli_tta.predicting.predictor import Prediction, Predictor

__all__ = ["InputError", "Prediction", "Predictor", "TranslatorError"]

logging.getLogger(__name__).addHandler(logging.NullHandler())  # the host application configures logging
