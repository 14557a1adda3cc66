"""An S3 server on loopback, and the variables that make it rclone's remote `store:`."""

import contextlib
import os

from tests.support.processes import service


def remote_at(port):
    settings = {
        "TYPE": "s3",
        "PROVIDER": "Rclone",
        "ENDPOINT": f"http://127.0.0.1:{port}",
        "ACCESS_KEY_ID": "tester",
        "SECRET_ACCESS_KEY": "not-a-secret",
    }
    remote = {f"RCLONE_CONFIG_STORE_{name}": value for name, value in settings.items()}
    return remote | {"RCLONE_CONFIG": os.devnull, "NO_PROXY": "127.0.0.1"}


@contextlib.contextmanager
def s3_server(folder, port):
    """Each folder inside `folder` is a bucket. Its log goes beside it."""
    (folder / "bucket").mkdir(parents=True, exist_ok=True)
    options = ["--addr", f"127.0.0.1:{port}", "--auth-key", "tester,not-a-secret"]
    command = ["rclone", "serve", "s3", folder, *options, "--config", os.devnull]
    with service(command, port, folder.parent) as process:
        yield process
