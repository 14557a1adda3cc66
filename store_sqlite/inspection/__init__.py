"""What the inspector reads. None of it is public, and none of it writes."""
