"""Programs that run in the peers' environment. Those that are timed take their settings as one JSON argument."""
