"""`bisect-nn fix`: a model that avoids the faults that the search found."""
