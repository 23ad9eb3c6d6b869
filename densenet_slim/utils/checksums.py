"""The checksum that TFRecord files and TensorFlow checkpoints share."""

import google_crc32c


def compute_masked_crc32c(data: bytes) -> int:
    """Returns the CRC-32C of `data` with LevelDB's mask."""
    checksum = google_crc32c.value(data)
    return ((checksum >> 15 | checksum << 17) + 0xA282EAD8) % 2**32
