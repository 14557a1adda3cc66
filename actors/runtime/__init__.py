"""The kernel. It decides who runs when, and knows nothing of what a run does.

node/       what a process has one of. The `host` holds the data folder, the `pool` keeps an actor
            for each awake session, and the `scheduler` wakes sessions when they are due.
session/    what each awake session has. Its `actor` takes requests from the `mailbox`, commits
            them, and publishes on the `stream`. A driver reaches it through a `port`.
observer    is told what happens, for logs and metrics
"""
