"""The worker registry, admission, placement and failover. No I/O and no clock."""
