"""What a commit owes to other sessions and to hooks, until it has got there."""
