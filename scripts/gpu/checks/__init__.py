"""The parts of check.py: its servers, its checks and its report."""
