"""Private: one session's file, and every rule as a synchronous function over a transaction."""
