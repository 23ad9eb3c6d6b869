"""Prediction: the predictor, the runtimes of exported files, and Grad-CAM."""
