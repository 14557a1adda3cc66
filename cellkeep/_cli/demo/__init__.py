"""`cellkeep demo`: its agents, its tour and its command."""
