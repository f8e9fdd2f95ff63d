"""Metrics, bootstrap intervals, run comparison and the schema of results.json."""
