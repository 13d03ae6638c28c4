"""The ways from a module to side b. A route is one file with a `ROUTE`, and `table.py` finds it."""
