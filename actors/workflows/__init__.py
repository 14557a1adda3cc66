"""Workflows: the user's own async function, with recorded steps."""
