"""Other ways to write an op. `table.py` lists them."""
