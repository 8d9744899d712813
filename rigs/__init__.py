"""Models, trainers and made-up runs that the tests and the benchmarks share."""
