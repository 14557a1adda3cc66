"""State that many agents share. Any session can be the board."""
