"""Makes text that came from users safe to print."""


def printable(text: str) -> str:
    """Escapes control characters, so that a name can't move the cursor or recolour a terminal."""
    return "".join(character if character.isprintable() else ascii(character)[1:-1] for character in text)
