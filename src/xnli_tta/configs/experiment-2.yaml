# tta-test: the paper's Experiment 2, on XNLI's official splits with every view by Marian. The table has both of its
# settings: mean[en] and nelder-mead[en] add English to the original, mean and nelder-mead add close and far too.
views: en,close,far
translator: marian
