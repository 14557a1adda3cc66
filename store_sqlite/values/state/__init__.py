"""A session's JSON state, and the changes to it."""
