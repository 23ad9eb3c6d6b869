"""The CPU suites. Each takes a `BenchmarkContext`, and yields `Comparison`s."""
