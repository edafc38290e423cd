"""Users' text, made safe for a terminal."""


def printable(text: str) -> str:
    """Names come from files, and a terminal would obey their control characters."""
    return text if text.isprintable() else "".join(c if c.isprintable() else ascii(c)[1:-1] for c in text)
