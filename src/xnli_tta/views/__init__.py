"""The views of each example, and the sources of their texts."""
