"""Generates in bulk for `kvport batch`, from one JSONL file into another (docs/batch.md)."""
