"""The command's environment, and the `.env` file that adds to it."""

import io
import os
from pathlib import Path

import click
import webencodings

# As it was before `.env` and the app added to it, so that a new process reads that file afresh.
original: dict[str, str] = {}


def load() -> None:
    """Read `.env` in the working folder. The real environment wins over it."""
    original.update(os.environ)
    if not (path := Path(".env")).is_file():
        return
    import dotenv

    try:
        text, _ = webencodings.decode(path.read_bytes(), "utf-8", errors="strict")
        dotenv.load_dotenv(stream=io.StringIO(text, newline=None))
    except (OSError, ValueError) as error:
        raise click.ClickException(
            f"Cannot read .env ({type(error).__name__}). Save it as UTF-8."
        ) from None
