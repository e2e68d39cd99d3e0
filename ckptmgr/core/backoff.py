"""How long to leave a failing store alone."""

import time

FIRST_PAUSE, LONGEST_PAUSE = 0.5, 60.0


def pause(failing_since: float) -> float:
    """As long as it has been failing, which doubles the pause each time."""
    return min(FIRST_PAUSE + max(time.monotonic() - failing_since, 0), LONGEST_PAUSE)
