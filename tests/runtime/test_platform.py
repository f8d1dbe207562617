import os
import platform
import signal
import sys

import pytest

from opentps_stfrue.runtime.platform import (
    OperatingSystem,
    count_available_cores,
    get_operating_system,
    has_display,
    read_cpu_features,
    treat_termination_as_interrupt,
)


@pytest.fixture
def signal_handlers(monkeypatch):
    """The handlers that are installed, by signal number. Those of the test process stay unchanged."""
    handlers = {}
    monkeypatch.setattr(signal, "signal", handlers.__setitem__)
    monkeypatch.setattr(signal, "getsignal", handlers.get)
    return handlers


def test_platform_functions_on_windows_use_no_linux_feature(monkeypatch, signal_handlers):
    monkeypatch.setattr(platform, "system", lambda: "Windows")
    monkeypatch.setattr(sys, "platform", "win32")
    monkeypatch.delattr(os, "sched_getaffinity", raising=False)
    monkeypatch.delattr(signal, "SIGHUP", raising=False)
    monkeypatch.delenv("DISPLAY", raising=False)
    treat_termination_as_interrupt()
    assert signal_handlers == {signal.SIGTERM: signal.default_int_handler}
    assert get_operating_system() == OperatingSystem.WINDOWS
    assert count_available_cores() == os.cpu_count()
    assert read_cpu_features() == frozenset()
    assert has_display()


def test_treat_termination_as_interrupt_ignored_signal_stays_ignored(signal_handlers):
    signal_handlers[signal.SIGTERM] = signal.SIG_IGN
    treat_termination_as_interrupt()
    assert signal_handlers[signal.SIGTERM] == signal.SIG_IGN
