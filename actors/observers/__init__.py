"""The listeners that turn what the kernel reports into logs, metrics and traces."""
