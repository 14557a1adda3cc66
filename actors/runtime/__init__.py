"""The actors, and what wakes them and carries their letters and events."""
