"""Runs `python -m densenet_slim COMMAND`."""

from densenet_slim.cli.main import main

main()
