"""Other people's chat protocols, as translations of the operations and the stream."""
