"""Reads tables of images and labels."""
