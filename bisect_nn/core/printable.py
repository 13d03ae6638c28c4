"""Makes text from a model or a backend safe to print."""


def printable(text: str) -> str:
    """Spells out control and direction characters."""
    return "".join(c if c.isprintable() else c.encode("unicode_escape").decode() for c in text)


def plain(text: object, most: int = 2000) -> str:
    """Makes text from a model or a backend printable, and cuts it short."""
    whole = str(text)
    return printable(whole) if len(whole) <= most else f"{printable(whole[:most])}…"
