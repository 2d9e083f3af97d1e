"""Cards for a test, emulated or real, behind one interface."""

import contextlib
import dataclasses
import functools
import json
import os
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path

HERE = Path(__file__).resolve().parent
GIB = 2**30
NVML_STATES = ("working", "missing", "failing", "foreign-pids")
USABLE_SHARE = 0.9915  # of a card's nominal size, as in src/cards.cpp; the driver keeps the rest


class NotEnoughCards(Exception):
    """This machine's real cards are too few or too small."""


@dataclasses.dataclass
class Peaks:
    """The most bytes seen in use: `cards[card]` by everyone, `pids[card][pid]` by one process."""

    cards: list[int] = dataclasses.field(default_factory=list)
    pids: list[dict[int, int]] = dataclasses.field(default_factory=list)


class Cards:
    """Cards, numbered from 0, for any process that is started with `env`."""

    def __init__(self, env: dict[str, str], uuids: list[str], *, emulated: bool, nvml: str):
        if nvml not in NVML_STATES:
            raise ValueError(f"nvml={nvml!r} is not one of {NVML_STATES}")
        self.uuids = uuids
        self.emulated = emulated
        self.env = dict(env)
        if nvml != "working":
            self.env.update(NOGPU_NVML=nvml, PYTHONPATH=_first(HERE / "broken_nvml", "PYTHONPATH"))
        self._own_env = env  # the rig's processes keep a working NVML, whatever a test does to `env`
        self._ballast = [{"pid": None, "bytes": 0} for _ in uuids]

    @contextlib.contextmanager
    def hold(self, card: int, gib: float) -> Iterator[int]:
        """A stranger holds `gib` of a card, its context included. Gives the stranger's pid."""
        with self._helper("stranger.py", self.uuids[card], "hold", int(gib * GIB)) as (process, _):
            yield process.pid

    @contextlib.contextmanager
    def watch(self) -> Iterator[Peaks]:
        """Samples NVML from another process. The peaks are filled in when the block ends, and leave out ballast."""
        peaks = Peaks()
        with self._helper("watcher.py", *self.uuids) as (process, _):
            try:
                yield peaks
            finally:
                for seen, ballast in zip(json.loads(process.communicate("\n")[0]), self._ballast, strict=True):
                    peaks.cards.append(seen["used"] - ballast["bytes"])
                    peaks.pids.append({int(pid): n for pid, n in seen["pids"].items() if int(pid) != ballast["pid"]})

    @contextlib.contextmanager
    def _shrink(self, card: int, gib: float) -> Iterator[None]:
        with self._helper("stranger.py", self.uuids[card], "leave", int(gib * GIB * USABLE_SHARE)) as (process, held):
            self._ballast[card] = {"pid": process.pid, "bytes": int(held)}
            yield

    @contextlib.contextmanager
    def _helper(self, script: str, *arguments: object) -> Iterator[tuple[subprocess.Popen, str]]:
        """Helpers print a line when ready and end with their stdin, so none outlives a test run that is killed."""
        command = [sys.executable, HERE / script, *map(str, arguments)]
        pipe = subprocess.PIPE
        with subprocess.Popen(command, env=self._own_env, stdin=pipe, stdout=pipe, text=True) as process:
            try:
                if not (line := process.stdout.readline()):
                    raise RuntimeError(f"{script} {arguments} failed; its error is on stderr")
                yield process, line
            finally:
                process.kill()


@functools.cache
def build() -> Path:
    """Builds the emulator unless it is up to date, and gives its folder."""
    folder = Path(os.environ.get("NOGPU_BUILD") or HERE.parents[1] / "build" / "emulator").resolve()
    env = {**os.environ, "NOGPU_BUILD": str(folder), "PYTHON": sys.executable}
    subprocess.run([HERE / "build.sh"], env=env, check=True)
    return folder


@contextlib.contextmanager
def emulated_cards(
    count: int, gib: float = 80, *, speedup: float | None = None, nvml: str = "working", flash: bool = False
) -> Iterator[Cards]:
    """A machine of its own. Kernels run `speedup` times faster than an A100's, or take no time if it is None.

    With `flash`, it has the stand-in for flash-attn.
    """
    folder = build()
    with tempfile.TemporaryDirectory(prefix="nogpu-", ignore_cleanup_errors=True) as state:
        env = _base_env() | {
            "LD_PRELOAD": _first(Path("libnogpu.so"), "LD_PRELOAD"),  # by name: this list splits at spaces too
            "LD_LIBRARY_PATH": _first(folder, "LD_LIBRARY_PATH"),
            "NOGPU_STATE": state,
            "NOGPU_DEVICES": str(count),
            "NOGPU_MEMORY_GIB": str(gib),
            "NOGPU_SPEEDUP": str(speedup or 0),
        }
        env.pop("CUDA_VISIBLE_DEVICES", None)
        if flash:
            env["PYTHONPATH"] = _first(HERE / "flash", "PYTHONPATH")
        uuids = [f"GPU-{card + 1:02x}000000-0000-0000-0000-000000000000" for card in range(count)]
        yield Cards(env, uuids, emulated=True, nvml=nvml)


@contextlib.contextmanager
def real_cards(count: int, gib: float = 80, *, nvml: str = "working") -> Iterator[Cards]:
    """Cards of this machine, each with a ballast process that leaves as much free as a card of `gib` has."""
    # A card sold as "80 GB" or "48 GB" can report a few percent less.
    roomy = [card for card in installed_cards() if card["free"] >= 0.97 * gib * GIB]
    if len(roomy) < count:
        raise NotEnoughCards(f"needs {count} cards with {gib} GiB free; found {len(roomy)}")
    uuids = [card["uuid"] for card in roomy[:count]]
    cards = Cards(_base_env() | {"CUDA_VISIBLE_DEVICES": ",".join(uuids)}, uuids, emulated=False, nvml=nvml)
    with contextlib.ExitStack() as stack:
        for index, card in enumerate(roomy[:count]):
            if card["free"] > (gib + 1) * GIB:  # the ballast's own context needs room
                stack.enter_context(cards._shrink(index, gib))
        yield cards


def installed_cards() -> list[dict]:
    """What NVML says of each card that CUDA_VISIBLE_DEVICES allows."""
    import pynvml

    try:
        pynvml.nvmlInit()
    except pynvml.NVMLError:
        return []
    found = []
    for index in range(pynvml.nvmlDeviceGetCount()):
        handle = pynvml.nvmlDeviceGetHandleByIndex(index)
        memory = pynvml.nvmlDeviceGetMemoryInfo(handle)
        uuid, name = pynvml.nvmlDeviceGetUUID(handle), pynvml.nvmlDeviceGetName(handle)
        found.append({"index": index, "uuid": uuid, "name": name, "total": memory.total, "free": memory.free})
    if (visible := os.environ.get("CUDA_VISIBLE_DEVICES")) is None:
        return found
    return [
        card
        for item in visible.split(",")
        for card in found
        if item == str(card["index"]) or (item.startswith("GPU-") and card["uuid"].startswith(item))
    ]


def _first(path: Path, variable: str) -> str:
    return os.pathsep.join(filter(None, [str(path), os.environ.get(variable)]))


def _base_env() -> dict[str, str]:
    return {
        **os.environ,
        "PATH": _first(Path(sys.executable).parent, "PATH"),
        "USE_HUB_KERNELS": "0",  # on CUDA, transformers fetches kernels from the Hub
        "HF_HUB_OFFLINE": "1",
        "OMP_NUM_THREADS": "1",
        "MASTER_ADDR": "127.0.0.1",
        "PET_LOCAL_ADDR": "127.0.0.1",  # torchrun would otherwise hand ranks the host's name
        "GLOO_SOCKET_IFNAME": "lo",
        "NCCL_SOCKET_IFNAME": "lo",
    }
