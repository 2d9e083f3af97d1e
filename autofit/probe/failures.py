"""Reports the exception that ends a process, and whether it is the job's or the probe's."""

from __future__ import annotations

import atexit
import contextlib
import os
import sys
import traceback
from types import TracebackType

from . import events
from .session import Session

_PROBE_FOLDER = os.path.dirname(__file__) + os.sep
# These only pass the job's calls on to builtins, which have no frame of their own to fail in.
_PASSING_ON = ("output_folders.py", "moving.py", "shadow.py", "redirect.py", "native.py", "patching.py")


def watch(session: Session) -> None:
    previous_hook = sys.excepthook
    reported: BaseException | None = None

    def report_once(error: BaseException | None) -> None:
        nonlocal reported
        if error is not None and error is not reported:
            reported = error
            _report(session, error)

    def hook(kind: type[BaseException], error: BaseException, trace: TracebackType | None) -> None:
        report_once(error)
        previous_hook(kind, error, trace)

    sys.excepthook = hook
    # rich and others replace the hook without calling it; the interpreter keeps the exception all the same.
    atexit.register(lambda: report_once(getattr(sys, "last_value", None)))


def _report(session: Session, error: BaseException) -> None:
    session.prepared_data.mark_after(error)
    if session.on_failure:
        session.on_failure(error)
    if session.ending:
        session.ending.report_refusals()
    summary = traceback.TracebackException.from_exception(error)
    in_probe = bool(summary.stack) and _is_probes_fault(summary.stack[-1])
    if not in_probe:
        summary.stack[:] = [frame for frame in summary.stack if not frame.filename.startswith(_PROBE_FOLDER)]
    with contextlib.suppress(OSError):
        text = "".join(summary.format())[-20000:]
        session.emit(events.Failure(error=f"{type(error).__name__}: {error}"[:2000], traceback=text, in_probe=in_probe))


def _is_probes_fault(frame: traceback.FrameSummary) -> bool:
    passes_on = frame.filename.endswith(_PASSING_ON) or "original(" in (frame.line or "")
    return frame.filename.startswith(_PROBE_FOLDER) and not passes_on
