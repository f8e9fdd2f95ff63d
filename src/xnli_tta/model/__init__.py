"""The classifier: loading, batching and the forward pass."""
