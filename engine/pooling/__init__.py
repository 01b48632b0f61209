"""Running a model that embeds or reranks."""
