"""`isoshard check`, with ranks that are forked and so need not import torch again. It prints the status last."""

import contextlib
import os
import subprocess
import sys

from isoshard.__main__ import main

Popen = subprocess.Popen


class Forked:
    def __init__(self, command, env, **_):
        self.pid, self.status = os.fork(), None
        if self.pid == 0:
            os.setsid()
            os.environ.clear()
            os.environ.update(env)
            subprocess.Popen, sys.stdout, sys.stderr = Popen, sys.__stderr__, sys.__stderr__
            try:
                os._exit(main(command[3:]))
            except SystemExit as exit:
                os._exit(exit.code or 0)
            except BaseException:
                sys.excepthook(*sys.exc_info())
            finally:
                os._exit(1)

    def poll(self, options=os.WNOHANG):
        with contextlib.suppress(ChildProcessError):
            pid, status = os.waitpid(self.pid, options)
            self.status = os.waitstatus_to_exitcode(status) if pid else None
        return self.status

    def wait(self):
        return self.poll(0)


if __name__ == "__main__":
    subprocess.Popen = Forked
    print(main(["check", *sys.argv[1:]]))
