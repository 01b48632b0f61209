"""Everything that crosses the bridge, with a file for each conversation."""
