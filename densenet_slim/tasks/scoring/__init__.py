"""The numerical methods of the tasks: metrics, intervals and fitting."""
