"""Image decoding: common formats, DICOM, and the scaling of high bit depths."""
