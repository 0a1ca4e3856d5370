"""vLLM's offline engine, on any platform that vLLM has."""
