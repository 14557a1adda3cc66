"""The providers' protocols: writing requests, and reading replies and errors."""
