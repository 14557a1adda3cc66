"""Incremental backups: a copy of a data folder that is brought up to date in rounds.

A *target* is where the backup is kept. It holds *copies* of sessions and artifacts, each named by
the hash of its bytes and never changed, and a *catalog* that says which copies make up the backup.

A round adds the copies of the sessions that changed, then adds one file to the catalog, and only
then removes the copies that are no longer needed. So wherever a round stops, the catalog describes
a whole backup.
"""
