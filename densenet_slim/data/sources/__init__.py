"""One module per input format of the converter. Each reads its files into a `Manifest`."""
