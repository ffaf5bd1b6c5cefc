"""Holds generated text to a JSON schema, a regex, a list of choices or a grammar, for structured output."""
