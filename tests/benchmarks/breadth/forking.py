"""Runs work in a fork of this process, which saves its imports and survives its crash."""

import multiprocessing
import os
import sys
import traceback

TIMEOUT_SECONDS = 300


def run_forked(work, log):
    """Returns the dict that `work` returns, or one with an "error". Its output goes to `log`.

    This process must not have computed with torch, whose threads do not survive a fork.
    """

    def run():
        with log.open("w") as file:
            os.dup2(file.fileno(), 1)
            os.dup2(file.fileno(), 2)
        try:
            result = work()
        except Exception as error:
            traceback.print_exc()
            result = {"error": repr(error)[:300]}
        sys.stdout.flush()
        sys.stderr.flush()
        sender.send(result)

    context = multiprocessing.get_context("fork")
    receiver, sender = context.Pipe(duplex=False)
    child = context.Process(target=run)
    child.start()
    sender.close()
    try:
        if receiver.poll(TIMEOUT_SECONDS):
            return receiver.recv()
        return {"error": f"it took more than {TIMEOUT_SECONDS} s"}
    except EOFError:
        child.join()
        return {"error": f"its process ended with status {child.exitcode}"}
    finally:
        child.kill()
        child.join()
        receiver.close()
