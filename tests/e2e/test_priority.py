"""On a CPU, the LM's steps give way to an encoder."""

import contextlib
import os
import sys

import psutil
import pytest

from support.cluster import eventually, local_cluster, question
from support.tiny import picture


def nicer_threads():
    own, found = os.nice(0), set()
    for thread in psutil.Process().threads():
        with contextlib.suppress(ProcessLookupError):
            if os.getpriority(os.PRIO_PROCESS, thread.id) > own:
                found.add(thread.id)
    return found


@pytest.mark.skipif(sys.platform != "linux" or os.nice(0) == 19, reason="needs a thread's niceness")
def test_only_the_engine_its_helper_and_the_decoder_are_nicer(vision_model):
    before = nicer_threads()
    with local_cluster(vision_model, threads=2) as cluster:

        def both_are():
            cluster.generate(question(picture(0), max_tokens=50))
            return len(nicer_threads() - before) == 3

        assert eventually(both_are)
