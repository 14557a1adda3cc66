"""What all of a process's sessions share."""
