"""Data sets: records, their index and splits, image decoding, and conversion from other sources."""
