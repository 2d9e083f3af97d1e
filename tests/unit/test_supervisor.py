"""A job under the supervisor behaves as if it had been started directly."""

import contextlib
import functools
import os
import pty
import signal
import subprocess
import sys
import termios
import time

import psutil
import pytest

from tests.project import MiB, wait_until

# After a crash it runs `autofit --version`, which stands for the next launch.
DRIVER = """
import os, sys
from autofit.supervise.order import Supervision
Supervision(again=["--version"], own_variables={"OWN": "1"}).become(
    [sys.executable, "-uc", sys.argv[1]], os.environ | {"ADDED": "x y"}, node="", restarts=0, leads=True, links=[]
)
"""
RESTARTED = "autofit 0."
TRACE = 'Traceback (most recent call last):\n  File "train.py", line 3, in forward\n    x = f(x)\n'
OOM = f"{TRACE}torch.OutOfMemoryError: CUDA out of memory. Tried to allocate 2.00 GiB. GPU 0 has a total capacity\n"
COUNTS = """
import select, signal
for number in (signal.SIGUSR1, signal.SIGTERM, signal.SIGINT):
    signal.signal(number, lambda n, _: print(signal.Signals(n).name))
print("ready")
while not select.select([0], [], [], 0.1)[0]:  # Python would miss a signal that comes just before a blocking read
    pass
"""
RANKS = """
import subprocess, sys, time
rank = subprocess.Popen(["sleep", "600"], start_new_session=True)
print(rank.pid)
time.sleep(600)
"""


def command(code):
    return [sys.executable, "-c", DRIVER, code]


def run(code, **more):
    return subprocess.run(command(code), capture_output=True, text=True, timeout=60, **more)


@contextlib.contextmanager
def started(code, **more):
    pipe = subprocess.PIPE
    with subprocess.Popen(command(code), stdin=pipe, stdout=pipe, text=True, start_new_session=True, **more) as process:
        try:
            yield process
        finally:
            process.kill()


def is_gone(pid):
    with contextlib.suppress(psutil.NoSuchProcess):
        return psutil.Process(pid).status() == psutil.STATUS_ZOMBIE
    return True


def test_streams_variables_and_status_are_the_jobs():
    code = (
        "import os, sys; print(input(), os.environ['ADDED'], [n for n in os.environ if n == 'OWN' or 'AUTOFIT' in n])"
    )
    ran = run(f"{code}; sys.stderr.write('a\\0b'); sys.exit(7)", input="typed\n")
    assert (ran.returncode, ran.stdout, ran.stderr) == (7, "typed x y []\n", "a\0b")


def test_a_flood_on_both_streams_keeps_its_order_in_one_file(tmp_path):
    code = "import os\nfor n in range(200000): os.write(1 + n % 2, b'%d\\n' % n)"
    with (tmp_path / "log").open("wb") as log:
        subprocess.run(command(code), stdout=log, stderr=log, check=True)
    assert list(map(int, (tmp_path / "log").read_text().split())) == list(range(200000))


def test_the_job_has_a_terminal_of_the_right_size_and_hears_ctrl_c_once():
    pid, terminal = pty.fork()
    if pid == 0:
        termios.tcsetwinsize(1, (33, 111))
        signal.signal(signal.SIGINT, signal.SIG_DFL)
        code = f"import os; print(os.isatty(0), os.isatty(1), os.isatty(2), *os.get_terminal_size(2))\n{COUNTS}"
        os.execv(sys.executable, command(code))
    shown = b""
    # Ctrl-C waits for the line's end, which print writes by itself. The handler could otherwise print before it.
    for awaited, typed in ((b"ready\r\n", b"\x03"), (b"SIGINT", b"")):
        while awaited not in shown:
            shown += os.read(terminal, 1000)
        os.write(terminal, typed)
    time.sleep(1)  # for a second one
    os.write(terminal, b"\x04")
    with contextlib.suppress(OSError):
        while piece := os.read(terminal, 1000):
            shown += piece
    assert os.waitpid(pid, 0)[1] == 0
    assert shown.replace(b"^C", b"") == b"True True True 111 33\r\nready\r\nSIGINT\r\n"


def to_each_process(pid, number):
    """As SLURM does."""
    for process in [psutil.Process(pid), *psutil.Process(pid).children(recursive=True)]:
        process.send_signal(number)


@pytest.mark.parametrize("send", [os.kill, os.killpg, to_each_process])
def test_each_signal_arrives_once(send):
    with started(COUNTS) as process:
        assert process.stdout.readline() == "ready\n"
        for number in (signal.SIGUSR1, signal.SIGUSR1, signal.SIGTERM):
            send(process.pid, number)
            assert process.stdout.readline() == f"{number.name}\n"
            time.sleep(0.6)
        assert (process.communicate()[0], process.returncode) == ("", 0)


def test_it_ends_by_the_signal_that_ended_the_job():
    with started("print('ready'); input()") as process:
        process.stdout.readline()
        process.terminate()
        assert process.wait(10) == -signal.SIGTERM


def test_what_nohup_ignores_stays_ignored():
    code = "import signal; print(signal.getsignal(signal.SIGHUP).name, signal.pthread_sigmask(signal.SIG_BLOCK, []))"
    assert run(code, preexec_fn=lambda: signal.signal(signal.SIGHUP, signal.SIG_IGN)).stdout == "SIG_IGN set()\n"


def test_an_inherited_descriptor_reaches_the_job():
    reader, writer = os.pipe()
    run(f"import os; os.write({writer}, b'hello')", pass_fds=[writer])
    assert os.read(reader, 10) == b"hello"


def test_a_reader_that_has_gone_breaks_the_jobs_pipe():
    with started("while True: print('x')", stderr=subprocess.DEVNULL) as process:
        process.stdout.close()
        assert process.wait(20) == 1


def kill_keeper(pid, number):
    next(one for one in psutil.Process(pid).children() if "keeper" in " ".join(one.cmdline())).send_signal(number)


@pytest.mark.parametrize("send", [os.kill, os.killpg, kill_keeper])
def test_no_rank_outlives_a_kill(send):
    with started(RANKS) as process:
        rank = int(process.stdout.readline())
        others = [one.pid for one in psutil.Process(process.pid).children(recursive=True)]
        send(process.pid, signal.SIGKILL)
        wait_until(lambda: all(map(is_gone, [rank, *others])), 10)


def test_what_a_finished_job_leaves_in_the_background_can_still_write():
    assert run("import subprocess; subprocess.Popen('sleep 1; echo uploaded', shell=True)").stdout == "uploaded\n"


def test_it_has_no_torch_and_is_small():
    with started("print('ready'); input()") as process:
        process.stdout.readline()
        own = psutil.Process(process.pid)
        assert not [region.path for region in own.memory_maps() if "-packages" in region.path]
        assert own.memory_info().rss < 60 * MiB


def failing(text, stream="stderr", status=1):
    return f"import sys; sys.{stream}.write({text!r}); sys.exit({status})"


@pytest.mark.parametrize("stream", ["stderr", "stdout"])
def test_a_lack_of_memory_starts_autofit_again_once_all_ranks_are_gone(stream):
    ran = run(f"{RANKS.replace('time.sleep(600)', '')}\n{failing(OOM, stream)}")
    assert RESTARTED in ran.stdout
    assert is_gone(int(ran.stdout.split()[0]))


@pytest.mark.parametrize(
    ("text", "is_retried"), [(OOM, True), (f"{OOM}skipping it\n{TRACE}RuntimeError: NaN\n", False)]
)
def test_under_accelerates_launcher_for_one_process(tmp_path, text, is_retried):
    (tmp_path / "train.py").write_text(failing(f"loading\n{text}"))
    words = [sys.executable, "-m", "accelerate.commands.launch", "--num_processes=1", "train.py"]
    assert (RESTARTED in run(f"import os; os.execv({words[0]!r}, {words})", cwd=tmp_path).stdout) == is_retried


BARS = "".join(f" 1%|#| {n}/100 [00:01<00:09]\n" for n in range(5))
NOT_MEMORY = {
    "an error": failing(f"{TRACE}KeyError: 'text'\n"),
    "a tip": failing("If you see CUDA out of memory, lower the batch size\n"),
    "caught, and the job went on": failing(OOM + BARS),
    "caught, and then another error": failing(f"{OOM}skipping that batch\n{TRACE}ValueError: loss is NaN\n"),
    "reported, and then an exit": failing("skipping a batch: CUDA out of memory. Tried to allocate 2.00 GiB\n"),
    "caught, and then a full disk": failing(f"{OOM}skipping that batch\n{TRACE}OSError: No space left on device\n"),
    "caught, and the job finished": failing(OOM, status=0),
    "a kill that was not the kernel's": "import os; os.kill(os.getpid(), 9)",
}


@pytest.mark.parametrize("code", NOT_MEMORY.values(), ids=NOT_MEMORY)
def test_nothing_else_is_retried(code):
    ran = run(code)
    assert RESTARTED not in ran.stdout
    assert ran.returncode == subprocess.run([sys.executable, "-c", code], capture_output=True).returncode


def test_a_job_that_was_told_to_end_is_not_restarted():
    code = f"import signal; signal.signal(15, lambda *_: exec({failing(OOM)!r})); print('ready'); signal.pause()"
    with started(code, stderr=subprocess.DEVNULL) as process:
        process.stdout.readline()
        process.terminate()
        assert (process.communicate()[0], process.returncode) == ("", 1)


def test_under_nohup_a_logout_does_not_turn_recovery_off():
    ignores = functools.partial(signal.signal, signal.SIGHUP, signal.SIG_IGN)
    with started(f"print('ready'); input(); {failing(OOM)}", preexec_fn=ignores, stderr=subprocess.DEVNULL) as process:
        process.stdout.readline()
        time.sleep(0.3)
        os.killpg(process.pid, signal.SIGHUP)
        time.sleep(0.6)
        assert RESTARTED in process.communicate("\n")[0]


@pytest.mark.slow
def test_a_rank_that_hangs_after_its_error_is_not_waited_for():
    text = "".join(f"[rank1]: {line}\n" for line in OOM.splitlines())
    assert RESTARTED in run(f"import sys, time; sys.stderr.write({text!r}); time.sleep(600)").stdout
