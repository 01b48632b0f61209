"""Arguments, and starting and stopping processes."""
