"""A file for each native family, named for its `model_type`.

Each has `build(config: ModelConfig) -> Model`, and knows its checkpoint's tensor names.
"""
