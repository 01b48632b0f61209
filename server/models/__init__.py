"""The models that one router serves. Each has its own workers, dispatcher and metrics."""
