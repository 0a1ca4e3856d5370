"""transformers as an engine, and the `transformers` backend's worker."""
