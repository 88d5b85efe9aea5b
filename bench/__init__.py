"""Benchmarks, profiling and the checks of an installation."""
