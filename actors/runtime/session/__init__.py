"""One awake session: its actor, and what that actor owns."""
