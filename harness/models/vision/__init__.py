"""Models that see. Only `decoding`, `processing` and `tower` need the `vision` extra, and load at the first image."""
