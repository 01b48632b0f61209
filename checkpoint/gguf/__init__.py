"""GGUF, llama.cpp's format: one file holds a model's configuration, tokenizer and weights."""
