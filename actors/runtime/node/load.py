"""How long models' streams should gather between two reads, given how busy the event loop is.

Most of what a delta costs is the wake-up: a read, a round of the loop, a frame and a write. Deltas
that are read together share all of that. On an idle loop there is no pause, so nothing is late.
"""

import time

_SECONDS_BETWEEN_LOOKS = 0.1
# Shares of one core. Between the two, the pause stays as it is.
_BUSY, _AT_EASE = 0.55, 0.35
_SHORTEST, _LONGEST = 0.02, 0.1


class Load:
    """Use it on the loop's thread. It has no task, so an idle server does nothing for it."""

    def __init__(self) -> None:
        self._pause = 0.0
        self._looked_at, self._worked = time.monotonic(), time.thread_time()

    def pause(self) -> float:
        if (passed := (now := time.monotonic()) - self._looked_at) >= _SECONDS_BETWEEN_LOOKS:
            share = ((worked := time.thread_time()) - self._worked) / passed
            self._looked_at, self._worked = now, worked
            if share > _BUSY:
                self._pause = min(_LONGEST, max(_SHORTEST, self._pause * 1.5))
            elif share < _AT_EASE:
                # The longer it has been at ease, the more it forgets.
                self._pause *= 0.8 ** min(passed / _SECONDS_BETWEEN_LOOKS, 100)
                self._pause *= self._pause >= _SHORTEST
        return self._pause
