"""Where the tests find the checkout and its build."""

import os
from pathlib import Path

ROOT = Path(__file__).parents[2]
BUILD = ROOT / os.environ.get("ISOSHARD_BUILD", "build/release")
