"""`bisect-nn triage`: many models in, a short list of distinct bugs out."""
