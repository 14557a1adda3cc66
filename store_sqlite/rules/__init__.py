"""What may happen to a session. Each rule takes a transaction and does no other I/O."""
