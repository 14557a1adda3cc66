"""Sharing state between agents: boards, their tools, leases and locks."""
