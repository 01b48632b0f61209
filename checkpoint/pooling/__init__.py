"""Models that give a vector or a score for a text: encoders, and decoders that are pooled."""
