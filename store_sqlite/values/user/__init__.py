"""Users' own types and functions, on their way into a file and back."""
