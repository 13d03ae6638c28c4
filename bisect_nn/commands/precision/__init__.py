"""`bisect-nn precision`: the fewest nodes that must stay in float32."""
