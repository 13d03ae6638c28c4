"""The protocol of a runtime and of a rewriter, and a folder for each built-in one."""
