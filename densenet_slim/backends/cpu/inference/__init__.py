"""The inference kernel, and the program that it runs."""
