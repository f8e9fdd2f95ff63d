"""Aggregators and statistics on saved scores, without torch."""
