"""Users' code around an agent's input, model calls and tool calls."""
