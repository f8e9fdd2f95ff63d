# tta-test or predict: mDeBERTa reads the original and the English, and BART reads the English too.
# mDeBERTa was trained on XNLI's validation split, so on XNLI the weights are cross-fitted on the test split.
checkpoint: MoritzLaurer/mDeBERTa-v3-base-mnli-xnli
views: en
experts: en=facebook/bart-large-mnli
