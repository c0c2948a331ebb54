import os
import pty
import subprocess
import sys

SCRIPT = """
import time
from passwright.base.progress import Deadline, in_phase, with_progress
from passwright.cli.progress import showing_progress

with showing_progress(), in_phase("fitting"), Deadline(300).enforced():
    for _ in with_progress("[bold]measuring", range(4), 4):
        time.sleep(0.15)
"""


def test_a_terminal_shows_the_phase_a_bar_and_the_time_left():
    ours, theirs = pty.openpty()
    subprocess.run([sys.executable, "-c", SCRIPT], stderr=theirs, env=os.environ | {"TERM": "xterm"}, check=True)
    shown = os.read(ours, 2**16).decode()
    for text in ("fitting: [bold]measuring (at most 5 min left)", "━", "75%"):
        assert text in shown


def test_a_log_stays_quiet():
    assert subprocess.run([sys.executable, "-c", SCRIPT], capture_output=True, check=True).stderr == b""


def test_a_log_hears_of_a_step_that_takes_long():
    impatient = "import passwright.cli.progress as log; log._QUIET_SECONDS = log._SECONDS_BETWEEN_LINES = 0.01"
    lines = subprocess.run(
        [sys.executable, "-c", impatient + SCRIPT], capture_output=True, text=True, check=True
    ).stderr
    assert lines.count("passwright: fitting: [bold]measuring (at most 5 min left), 75% done ...\n") > 1
