"""The data folder: session files, their schema, the index and the lock."""
