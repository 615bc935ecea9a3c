"""Benchmarks. `make bench` runs them and rewrites the figures in docs/performance.md."""
