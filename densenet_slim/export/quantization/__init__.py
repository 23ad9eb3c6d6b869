"""Conversion of the folded graph to int8."""
