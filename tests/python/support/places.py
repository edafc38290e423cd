"""Where the tests find the checkout and its build."""

import os
from pathlib import Path

SUPPORT = Path(__file__).parent
DATA = SUPPORT.parent / "data"
ROOT = SUPPORT.parents[2]
BUILD = ROOT / os.environ.get("ISOSHARD_BUILD", "build/release")
