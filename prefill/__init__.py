"""The throughput pool: it reads prompts, verifies drafts and hands sequences over."""
