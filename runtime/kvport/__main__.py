"""Runs the `kvport` command as `python -m kvport`."""

from kvport_cli import main

if __name__ == "__main__":
    main(prog_name="kvport")
