"""Readers and writers of CSV, JSON, Parquet and xlsx files."""
