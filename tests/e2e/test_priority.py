"""On a CPU, the LM's steps give way to an encoder."""

import contextlib
import os
import sys

import psutil
import pytest

from support.cluster import eventually, local_cluster, question
from support.tiny import picture


def nicer_threads(by):
    own, found = os.nice(0), set()
    for thread in psutil.Process().threads():
        with contextlib.suppress(ProcessLookupError):
            if os.getpriority(os.PRIO_PROCESS, thread.id) == own + by:
                found.add(thread.id)
    return found


@pytest.mark.skipif(sys.platform != "linux" or os.nice(0) > 9, reason="needs a thread's niceness")
def test_the_engine_and_its_helper_are_nicer_than_decoding(vision_model):
    before = nicer_threads(by=6)
    with local_cluster(vision_model, threads=2) as cluster:

        def both_are():
            cluster.generate(question(picture(0), max_tokens=50))
            return len(nicer_threads(by=6) - before) == 2

        assert eventually(both_are)
        [decoder, *_] = cluster.service("encoder")._decoding_threads.pages._pool._threads
        assert decoder.native_id in nicer_threads(by=5)
