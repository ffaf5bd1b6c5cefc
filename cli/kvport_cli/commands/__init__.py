"""Holds the commands, one to a module. Each imports its heavy libraries only once its arguments have been read."""
