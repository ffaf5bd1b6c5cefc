"""Builds the causal language models of the transformers library, which is imported only when one is needed."""
