"""Any other attention model: transformers' own modules, with our attention and products in them."""
