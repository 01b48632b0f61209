"""Text in and out: templates, grammars, and the parts of an answer. No I/O and no clock."""
