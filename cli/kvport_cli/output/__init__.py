"""What the commands print, draw and save."""
