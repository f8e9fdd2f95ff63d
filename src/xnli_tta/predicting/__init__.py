"""Prediction on new examples: file jobs and the Python API."""
