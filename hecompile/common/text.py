"""Text that came from a file, on its way to a terminal."""


def printable(text: str) -> str:
    """With control characters spelled out, so that no escape sequence reaches the terminal."""
    return "".join(c if c.isprintable() else c.encode("unicode_escape").decode() for c in text)
