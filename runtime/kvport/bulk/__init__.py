"""Bulk generation behind `kvport batch`: a JSONL file in, a JSONL file out (docs/batch.md)."""
