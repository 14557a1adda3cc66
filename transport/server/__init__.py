"""HTTP, server-sent events and the websocket, on one port."""
