"""Results as JSON, tables, an HTML page and W&B charts."""
