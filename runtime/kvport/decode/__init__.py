"""The decode loop: token ids in, token ids out."""
