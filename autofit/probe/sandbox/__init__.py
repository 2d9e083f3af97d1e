"""The sandbox's Python side. Under overlayfs the kernel redirects writes; in the other tiers `redirect` does.

`trackers` turns the known ones off, and `network` cuts a rank off from every server.
"""

from __future__ import annotations

from ..config import ProbeConfig
from . import moving, trackers


def install(config: ProbeConfig) -> None:
    if config.sandbox.tier == "overlay":
        moving.allow_across_mounts()
    else:
        from . import native, redirect
        from .shadow import Shadow

        shadow = Shadow(config.sandbox)
        redirect.install(shadow)
        native.install(shadow)
    trackers.silence(config.scratch)
