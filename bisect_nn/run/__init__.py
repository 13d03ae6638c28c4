"""One run of a command, from its options to its published folder."""
