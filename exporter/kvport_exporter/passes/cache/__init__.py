"""Adding a cache to a graph that has none. docs/architecture.md explains the rewrite."""
