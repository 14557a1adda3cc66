"""Private: one session's file, and every rule as a synchronous function over a transaction.

None of these imports one above it:

    incremental/   incremental backups
    maintenance/   full backups, exports and checks of a whole data folder
    inspection/    what the inspector reads
    disk/          files: a session's, the index, artifacts' bytes
    rules/         what may happen to a session
    cells/         users' own tables and methods
    board/         the rules of state that agents share
    tracing        noting activities for observers
    transaction    what every rule is given
    sandbox        the guards around users' SQL
    values/        records, events, errors and limits
"""
