"""The throughput pool: it prefills prompts, verifies drafts and hands sequences over."""
