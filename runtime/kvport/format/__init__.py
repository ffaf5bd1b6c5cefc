"""Defines the contract between the exporter and the runtime: what a file holds, and where."""
