"""What a session waits for, and the journal of a workflow's steps."""
