"""Says whether the difference between two runs is a bug. The statistics and the rules are in src/parity/."""

from .capture import dump_gradients
from .comparing import compare
from .measuring import Parity, assert_parity, parity
from .page import html_of, page_of, require_room_for_page, write_page
from .report import Report, Verdict
from .set_ups import SetUp

__all__ = [
    "Parity",
    "Report",
    "SetUp",
    "Verdict",
    "assert_parity",
    "compare",
    "dump_gradients",
    "html_of",
    "page_of",
    "parity",
    "require_room_for_page",
    "write_page",
]
