"""The compare command: settings, curves and paired differences of several runs."""
