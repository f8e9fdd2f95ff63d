"""Task-specific logic: targets, scores, decoding and metrics."""
