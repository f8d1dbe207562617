"""Waiting for processes to end."""

import time

import psutil


def has_exited(process):
    try:
        return process.status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


def wait_for_exit(processes, timeout_s=10):
    deadline = time.monotonic() + timeout_s
    while not all(map(has_exited, processes)):
        assert time.monotonic() < deadline, f"Still running after {timeout_s} s: {processes}"
        time.sleep(0.02)
