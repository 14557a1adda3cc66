"""Private: bytes on the wire. The server, its clients and the protocol adapters."""
