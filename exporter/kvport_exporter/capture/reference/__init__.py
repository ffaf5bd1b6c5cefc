"""Runs the original module on real tensors, and decides when other logits agree with it."""
