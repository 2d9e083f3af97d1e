"""Which folders take a trial's real writes on this node."""

import contextlib
import dataclasses
import getpass
import os
import re
import sys
import zlib
from collections.abc import Callable, Iterator, Mapping

from autofit.probe.config import ProbeConfig
from autofit.run.sandbox import kernel
from autofit.run.sandbox.files import SHM, SYSTEM, listing, within, within_any

_HUB_PARTS = ("hub", "datasets", "modules", "xet", "assets", "evaluate", "metrics")
_CACHE_PARTS = (*(f"huggingface/{part}" for part in _HUB_PARTS), "torch/hub", "torch/kernels", "torch_extensions")
# Of a folder that many programs share, only these parts: people keep checkpoints and data in ~/.cache too.
_CACHE_VARIABLES: dict[str, tuple[str, ...]] = {
    "XDG_CACHE_HOME": _CACHE_PARTS,
    "HF_HOME": _HUB_PARTS,
    "TORCH_HOME": ("hub",),
    **dict.fromkeys(("HF_HUB_CACHE", "HUGGINGFACE_HUB_CACHE", "TRANSFORMERS_CACHE", "HF_DATASETS_CACHE"), ()),
    **dict.fromkeys(("HF_MODULES_CACHE", "HF_ASSETS_CACHE", "HF_XET_CACHE", "MODELSCOPE_CACHE"), ()),
    **dict.fromkeys(("TORCH_EXTENSIONS_DIR", "TORCHINDUCTOR_CACHE_DIR", "PYTORCH_KERNEL_CACHE_PATH"), ()),
    **dict.fromkeys(("TRITON_CACHE_DIR", "CUDA_CACHE_PATH", "NUMBA_CACHE_DIR", "CUPY_CACHE_DIR"), ()),
    **dict.fromkeys(("TIKTOKEN_CACHE_DIR", "CCACHE_DIR", "UV_CACHE_DIR", "PYTHONPYCACHEPREFIX"), ()),
}
# Folders through which a job talks to daemons.
_SERVICE_VARIABLES = re.compile(r"CUDA_MPS_PIPE_DIRECTORY|PMIX_SERVER_TMPDIR|PMIX_DSTORE_\w+_BASE_PATH")


def real(path: str | os.PathLike[str]) -> str:
    return os.path.realpath(os.path.expanduser(path))


def home_folder(environment: Mapping[str, str]) -> str:
    return real(environment.get("HOME") or "~")


def temporary_folder(environment: Mapping[str, str]) -> str:
    named = (environment.get(name, "") for name in ("TMPDIR", "TEMP", "TMP"))
    return real(next(filter(os.path.isdir, named), "/tmp"))


def can_be_protected(path: str) -> bool:
    return not within_any(path, SYSTEM) or (within(path, SHM) and path != SHM)


def inductor_cache(environment: Mapping[str, str]) -> str:
    """Where torch has it when the job runs alone. It would move with a TMPDIR of the trial's own."""
    try:
        user = getpass.getuser()
    except (KeyError, OSError):
        user = f"uid_{os.getuid()}"
    default = os.path.join(temporary_folder(environment), "torchinductor_" + re.sub(r'[\\/:*?"<>|]', "_", user))
    return environment.get("TORCHINDUCTOR_CACHE_DIR") or default


def caches(config: ProbeConfig, environment: Mapping[str, str]) -> list[str]:
    """The known caches, whether or not they exist. None of them holds or is anything of the user's."""
    home = home_folder(environment)
    known = {os.path.join(home, ".cache"): _CACHE_PARTS, os.path.join(home, ".nv"): ()}
    known[os.path.join(environment.get("TRITON_HOME") or home, ".triton")] = ()
    known[inductor_cache(environment)] = ()
    known |= {environment[name]: parts for name, parts in _CACHE_VARIABLES.items() if environment.get(name)}
    outputs = [path for path in map(real, config.outputs) if not within(os.getcwd(), path)]
    found = []
    for name, parts in known.items():
        if real(name) in (os.getcwd(), home):
            continue
        paths = [real(os.path.join(name, part)) for part in parts] or [real(name)]  # parts are often links
        may_be_made = _is_free(real(name), config, environment)
        found += [path for path in paths if may_be_made or os.path.isdir(path)]
    found = [path for path in found if _is_free(path, config, environment) and not within_any(path, outputs)]
    return list(dict.fromkeys(found))


def for_this_node(config: ProbeConfig, environment: Mapping[str, str], hide: Callable[[str], str]) -> ProbeConfig:
    """With this node's writable folders, and without the paths that would put a secret in plan.json."""
    sandbox = dataclasses.replace(
        config.sandbox,
        writable=_writable(config, environment),
        protected=[path for path in config.sandbox.protected if hide(path) == path],
        mount_layers=_mount_layers(config),
    )
    return dataclasses.replace(config, outputs=[path for path in config.outputs if hide(path) == path], sandbox=sandbox)


def _writable(config: ProbeConfig, environment: Mapping[str, str]) -> list[str]:
    own = [config.scratch, config.records, os.path.dirname(config.scan_cache)]
    if config.sandbox.tier != "overlay":
        own.append(config.sandbox.layers)
    services = [value for name, value in environment.items() if _SERVICE_VARIABLES.fullmatch(name)]
    shared = map(real, filter(os.path.isdir, ["/tmp/nvidia-mps", *services, *_preloaded_state(environment)]))
    found = [*SYSTEM, real(SHM), *map(real, filter(None, own)), *caches(config, environment)]
    return list(dict.fromkeys(found + [path for path in shared if _is_free(path, config, environment)]))


def node_layer(node_name: str) -> int:
    return zlib.crc32(os.fsencode(node_name)) + 1


def _mount_layers(config: ProbeConfig) -> dict[str, int]:
    """Nodes share the disks that hold the project and the result, and any that is remote. The rest are their own."""
    if not config.sandbox.node_layer or sys.platform != "linux":
        return {}
    shared = {os.stat(path).st_dev for path in (os.getcwd(), os.path.dirname(config.records))}
    layers = {}
    for point, mount in kernel.mounts().items():
        with contextlib.suppress(OSError):
            is_own = mount.is_local and os.stat(point).st_dev not in shared
            layers[point] = config.sandbox.node_layer if is_own else 0
    return layers


def _is_free(folder: str, config: ProbeConfig, environment: Mapping[str, str]) -> bool:
    guarded = (*config.sandbox.protected, os.getcwd(), home_folder(environment), temporary_folder(environment), "/tmp")
    return not any(within(path, folder) for path in guarded)


def _preloaded_state(environment: Mapping[str, str]) -> Iterator[str]:
    """Temporary folders in which a preloaded library, such as one that shares out GPUs, keeps shared memory.

    A variable names the folder, and a running process has a file in it mapped. A private copy would cut the job off.
    """
    if not environment.get("LD_PRELOAD"):
        return
    roots = ("/tmp", "/run", "/var/tmp", temporary_folder(environment))
    named = {real(value) for value in environment.values() if value.startswith("/") and within_any(value, roots)}
    named = set(filter(os.path.isdir, named))
    for pid in filter(str.isdigit, listing("/proc") if named else ()):
        with contextlib.suppress(OSError), open(f"/proc/{pid}/maps", errors="surrogateescape") as maps:
            mapped = (line[line.find("/") :] for line in maps if " rw-s " in line)
            yield from named.intersection(map(os.path.dirname, mapped))
