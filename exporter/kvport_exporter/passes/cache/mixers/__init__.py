"""Recognises the token mixers other than softmax attention, and builds the stateful operators that replace them."""
