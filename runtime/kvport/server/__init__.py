"""Implements the HTTP server behind `kvport serve` (docs/serving.md). Its modules need the `serve` extra."""
