"""Migrates what earlier releases stored, where it is opened. No other package knows an earlier model format."""
