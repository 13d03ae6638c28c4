"""Works out a fault's cause, blame, passes and fingerprint."""
