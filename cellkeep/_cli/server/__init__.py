"""`cellkeep serve`: a supervisor holds the port, and its workers serve.

By default the one worker is a task in the supervisor's own process. A deploy starts workers in new
processes, which take the sessions over. The first process then replaces itself with a bare
supervisor, so that it keeps its id and none of the old code.
"""
