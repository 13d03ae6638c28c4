"""What a runtime implements to be a side. The built-in ones are in `runtimes`."""
