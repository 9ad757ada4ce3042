"""Jobs for decoders' worker processes, which import this by its name."""

import os
import signal

import numpy as np

from triptych.services.media import jobs


def own_pid(file):
    yield os.getpid()


def squares(file, sides):
    for side in sides:
        yield np.full((side, side, 3), file[0] + side % 7, np.uint8)


def broken(file):
    yield 1 / 0


def pictures_or_crash(file, pages, limits, real=jobs.pictures):
    """As a decoder with a memory fault would, for a picture that is 13 pixels wide."""
    if pages[0][1].width == 13:
        os.kill(os.getpid(), signal.SIGSEGV)
    yield from real(file, pages, limits)
