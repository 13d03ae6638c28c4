"""`bisect-nn compare`: every tensor side by side."""
