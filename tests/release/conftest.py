import itertools
import os
import signal
import traceback
import warnings

import pytest


@pytest.fixture
def killed_at():
    """Run `action` in a forked process that is killed just before its so-manieth call of one of the `operations`.

    Returns whether it was, which it is not once the count is past the last call.
    """
    if not hasattr(os, "fork"):
        pytest.skip("needs fork")

    def run(count, operations, action):
        calls = itertools.count()

        def counted(original):
            def call(*arguments, **keywords):
                if next(calls) == count:
                    os.kill(os.getpid(), signal.SIGKILL)
                return original(*arguments, **keywords)

            return call

        with warnings.catch_warnings():
            warnings.simplefilter("ignore", DeprecationWarning)  # about threads, which the child does not need
            child = os.fork()
        if not child:
            try:
                for owner, name in operations:
                    setattr(owner, name, counted(getattr(owner, name)))
                action()
            except BaseException:
                traceback.print_exc()
                os._exit(1)
            os._exit(0)
        code = os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])
        assert code in (0, -signal.SIGKILL)
        return code != 0

    return run
