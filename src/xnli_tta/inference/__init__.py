"""The columnar inference pipeline, which is independent of Lightning."""
