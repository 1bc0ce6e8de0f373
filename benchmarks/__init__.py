"""Speed, measured against other engines and against the machine. See docs/benchmarks.md."""
