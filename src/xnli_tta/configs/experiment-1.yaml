# tta-test: the paper's Experiment 1, on XNLI's official splits with their released English translations.
views: en
translator: none
