"""Private: who runs when. The runtime, its actors and streams, the agent loop and models."""
