"""What spans sessions: their lists, failures and usage. None of it wakes a session."""
