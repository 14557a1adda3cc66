"""How a run starts, writes and ends, and who may have the session."""
