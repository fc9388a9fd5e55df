"""Waiting with a deadline, so that a test that would hang fails instead."""

import time

# Far beyond what any one process of a test takes, even on a busy machine.
SECONDS = 300
# Longer, so that a wait fails first, and says what it waited for.
SECONDS_OF_A_TEST = 400


def wait_until(condition, pause=0.002):
    deadline = time.monotonic() + SECONDS
    while not condition():
        if time.monotonic() > deadline:
            raise TimeoutError(f"Still waiting after {SECONDS} seconds.")
        time.sleep(pause)
