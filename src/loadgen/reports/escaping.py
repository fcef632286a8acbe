"""Text from servers and users stays text."""


def clean(text: str, limit: int = 4000) -> str:
    """Safe for a terminal: line breaks stay, and any other control or invisible character is spelt out."""
    kept = text[:limit].replace("\r\n", "\n").replace("\t", " ")
    safe = "".join(c if c.isprintable() or c == "\n" else ascii(c)[1:-1] for c in kept)
    return safe if len(text) <= limit and len(safe) <= limit else safe[: limit - 3] + "..."


def one_line(text: str, limit: int = 1000) -> str:
    """Cannot pass for a line of the report that holds it."""
    return " ".join(clean(text, limit).split())


def cell(text: str) -> str:
    """A spreadsheet would run a cell that starts with one of these signs."""
    line = one_line(text)
    return f"'{line}" if line.startswith(("=", "+", "-", "@")) else line
