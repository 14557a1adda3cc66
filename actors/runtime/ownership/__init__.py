"""Several processes: which of them has a session, and how a request reaches it.

A session's family hashes to a *slot*. The processes are *members* of a roster, which lets only one
of them hold a slot at a time. Each member works out the same shares from the list of members, gives
up what is not its own, and takes what is. A family that is at work when its slot is given up is
*kept* by the old owner until it comes to rest, so that it holds up none of its neighbours.
"""
