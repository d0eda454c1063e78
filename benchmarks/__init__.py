"""Speed, memory and endurance, each beside its peer in one run. See docs/performance.md."""
