"""`python -m isoshard`."""

import sys

from ._tools.cli.main import main

__all__ = ["main"]

if __name__ == "__main__":
    sys.exit(main())
