"""Side-by-side measurements against other libraries. docs/benchmarks.md gives the method."""
