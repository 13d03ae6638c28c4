"""Results to terminal, JSON, HTML and repro folder. It decides nothing."""
