"""DenseNet as a TF-Slim model. Imports nothing outside this directory, so it can be copied into another slim tree."""
