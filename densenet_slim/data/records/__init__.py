"""TFRecords: their schema, index and metadata, and the stores that hold them."""
