"""Holds the passes, each of which turns a graph into another graph."""
