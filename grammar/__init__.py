"""llguidance, run in processes of its own, so that no grammar can harm its caller."""
