"""Several machines. A store that they share has the roster, and every commit.

The *fence* is in that store: a member writes through rows of its own, which are deleted when its
lease runs out. Nobody can take its slots before then, and nothing that it sends lands after.
"""
