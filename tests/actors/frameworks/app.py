"""An agent of the kind that KIND names, for a real server."""

import os

from tests.actors.frameworks import kinds


def pay(what: str) -> str:
    """Pay for something."""
    with open("effects", "a") as file:
        print("pay", what, file=file)
    return f"paid {what}"


def fatal(what: str) -> str:
    """Crash."""
    with open("effects", "a") as file:
        print("fatal", what, file=file)
    os.kill(os.getpid(), 9)


bot = getattr(kinds, os.environ["KIND"])(os.environ["MODEL_URL"], [pay, fatal], ["pay"])
