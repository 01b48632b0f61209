"""Finding a model's files; its configuration, identity and tokenizer."""
