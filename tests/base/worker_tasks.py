"""Functions for a Worker to call."""

import os
import time


def echo(value):
    print("a library's chatter", flush=True)
    return value


def allocate(size):
    return len(bytearray(size))


def allocate_far_more_than(data):
    return allocate(2**32)


def crash():
    os._exit(3)


def hang():
    time.sleep(60)


def find(name):
    return __import__(name).__file__
