"""Makes text from servers and users harmless to a terminal, a report and a spreadsheet."""


def clean(text: str, limit: int = 4000) -> str:
    """Safe for a terminal: line breaks stay, and any other control or invisible character is spelt out."""
    kept = text[:limit].replace("\r\n", "\n").replace("\t", " ")
    safe = "".join(c if c.isprintable() or c == "\n" else ascii(c)[1:-1] for c in kept)
    return safe if len(text) <= limit and len(safe) <= limit else safe[: limit - 3] + "..."


def one_line(text: str, limit: int = 1000) -> str:
    """The text on one line, so that it cannot pass for a line of the report that holds it."""
    return " ".join(clean(text, limit).split())


def cell(text: str) -> str:
    """The text for a CSV cell. A spreadsheet would run one that starts with = + - or @ as a formula."""
    line = one_line(text)
    return f"'{line}" if line.startswith(("=", "+", "-", "@")) else line
