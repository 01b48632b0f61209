"""OpenAI's routes: what each takes, and how it writes its reply."""
