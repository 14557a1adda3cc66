"""The conversation: its messages, tool calls and checkpoints."""
