"""Implements OpenAI's Responses API, as a translation to and from a chat. It keeps no state."""
