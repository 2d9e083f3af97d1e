"""Cutting a rank off from servers, with real clients in real processes and a server on loopback."""

import http.server
import json
import os
import shutil
import signal
import subprocess
import sys
import threading
import time
from pathlib import Path

import psutil
import pytest

from autofit import probe
from autofit.probe.config import CONFIG_VARIABLE, Confinement, ProbeConfig
from autofit.probe.sandbox.network_gate import Job, endpoint
from autofit.run.sandbox import landlock

PRELUDE = """
import ctypes, http.client, json, os, socket, struct, subprocess, sys, threading
from _autofit_probe.sandbox import network

PORT = int(sys.argv[1])
URL = f"http://127.0.0.1:{PORT}"

def works(client, *arguments):
    try:
        client(*arguments)
    except OSError:
        return False
    return True

def plain(host="127.0.0.1", port=PORT):
    connection = http.client.HTTPConnection(host, port, timeout=5)
    connection.request("GET", "/plain")
    connection.getresponse().read()

def compiled():  # PyDLL holds the GIL throughout
    address = struct.pack("H", socket.AF_INET) + struct.pack("!H4B8x", PORT, 127, 0, 0, 1)
    with socket.socket() as client:
        if ctypes.PyDLL(None).connect(client.fileno(), address, len(address)):
            raise OSError
        client.sendall(b"GET /compiled HTTP/1.0\\r\\n\\r\\n")
        client.recv(100)

def program():
    code = f"import urllib.request; urllib.request.urlopen('{URL}/program')"
    if os.system(f'{sys.executable} -S -c "{code}" 2>/dev/null'):
        raise OSError

def answer(**more):
    print(json.dumps({"refused": network.refused(), "cannot_stop": network.cannot_stop(), **more}), flush=True)
"""
# A real filter that answers the call `seccomp` as a kernel without it does.
OLD_KERNEL = """
steps = [(0x20, 0, 0, 0), (0x15, 0, 1, network._MACHINES[os.uname().machine][1]), (6, 0, 0, 0x50026)]
steps.append((6, 0, 0, 0x7FFF0000))
code = ctypes.create_string_buffer(b"".join(struct.pack("HBBI", *step) for step in steps))
assert ctypes.CDLL(None).prctl(38, 1, 0, 0, 0) == 0
assert ctypes.CDLL(None).prctl(22, 2, struct.pack("HP", len(steps), ctypes.addressof(code))) == 0
"""


class Handler(http.server.BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"

    def do_GET(self):
        self.server.paths.append(self.path)
        self.send_response(200)
        self.send_header("Content-Length", "0")
        self.end_headers()

    do_HEAD = do_GET

    def log_message(self, *_):
        pass


class Server(http.server.ThreadingHTTPServer):
    """Stands for a tracker or a bucket. It counts connections and keeps the paths that were asked for."""

    def __init__(self, port=0):
        super().__init__(("127.0.0.1", port), Handler)
        self.paths = []
        self.connections = 0
        self.name = f"127.0.0.1:{self.server_port}"
        threading.Thread(target=self.serve_forever, args=(0.01,), daemon=True).start()

    def verify_request(self, *_):
        self.connections += 1
        return True

    def handle_error(self, *_):
        pass

    def __exit__(self, *_):
        self.shutdown()
        self.server_close()


@pytest.fixture
def server():
    """On a low port, as real ones are."""
    for port in range(20000 + os.getpid() % 5000, 26000):
        try:
            started = Server(port)
        except OSError:
            continue
        with started:
            yield started
        return


@pytest.fixture
def start(tmp_path, server):
    """Starts a script as a process of a trial."""
    shutil.copytree(Path(probe.__file__).parent, tmp_path / "probe/_autofit_probe")
    started = []

    def start(script, wrapper=(), **variables):
        environment = {
            "PATH": os.environ["PATH"],
            "PYTHONPATH": str(tmp_path / "probe"),
            "GLOO_SOCKET_IFNAME": "lo",
            "AWS_EC2_METADATA_DISABLED": "true",
            CONFIG_VARIABLE: str(tmp_path / "plan.json"),
            **variables,
        }
        command = [*wrapper, sys.executable, "-c", PRELUDE + script, str(server.server_port)]
        started.append(subprocess.Popen(command, cwd=tmp_path, env=environment, stdout=subprocess.PIPE))
        return started[-1]

    yield start
    for process in started:
        process.kill()
        process.wait()
        process.stdout.close()


def finish(process):
    output = process.communicate(timeout=90)[0]
    assert process.returncode == 0
    return json.loads(output.splitlines()[-1])


CLIENTS = """
import httpx, pyarrow.fs, requests, urllib.request

def with_httpx(client=httpx):
    try:
        client.get(URL + "/httpx")
    except httpx.TransportError as error:
        raise OSError from error

def curl():
    if subprocess.run(["curl", "-q", "-s", URL + "/curl"]).returncode:
        raise OSError

once = pyarrow.fs.AwsStandardS3RetryStrategy(max_attempts=1)
bucket = pyarrow.fs.S3FileSystem(anonymous=True, region="here", endpoint_override=URL, retry_strategy=once)
session, pool = requests.Session(), httpx.Client()
clients = {
    "urllib": lambda: urllib.request.urlopen(URL + "/urllib").close(),
    "requests": lambda: requests.get(URL + "/requests"),
    "requests' pool": lambda: session.get(URL + "/session"),
    "httpx": with_httpx,
    "httpx's pool": lambda: with_httpx(pool),
    "pyarrow's pool": lambda: bucket.get_file_info("bucket/key"),
    "by IPv6": lambda: plain("::ffff:127.0.0.1"),
    "compiled": compiled,
    "program": program,
    "curl": curl,
}
import concurrent.futures, shutil
thread = concurrent.futures.ThreadPoolExecutor(1)
clients["earlier thread"] = lambda: thread.submit(compiled).result()
if not shutil.which("curl"):
    del clients["curl"]
if not os.path.exists("/proc/net/tcp6"):
    del clients["by IPv6"]
before = {name: works(client) for name, client in clients.items()}
urllib.request.urlopen(URL + "/last").close()
socket.setdefaulttimeout(5)
network.cut()
network.cut()
answer(before=before, after={name: works(client) for name, client in clients.items()})
"""


def test_every_kind_of_client_reaches_the_server_until_the_cut(start, server):
    result = finish(start(CLIENTS))
    assert result["before"] == dict.fromkeys(result["before"], True)
    assert result["after"] == dict.fromkeys(result["before"], False)
    assert server.paths[len(result["before"]) :] == ["/last"]
    assert result["refused"] == [server.name]
    assert result["cannot_stop"] == ""


def test_refusals_are_listed_in_order_and_once(start, server):
    with Server() as other:
        script = f"network.cut()\nfor port in ({other.server_port}, PORT) * 2: works(plain, '127.0.0.1', port)\n"
        result = finish(start(script + "network.refused()\nanswer()"))
    assert result["refused"] == [other.name, server.name]
    assert server.connections == other.connections == 0


RANK = """
import torch, torch.distributed as dist

rank, port = int(os.environ["RANK"]), int(os.environ["STORE_PORT"])
listener = int(os.environ["STORE_FD"]) if rank == 0 else None
store = dist.TCPStore("127.0.0.1", port, 2, rank == 0, master_listen_fd=listener)
dist.init_process_group("gloo", store=store, rank=rank, world_size=2)
network.cut(has_other_tasks=os.environ["TASKS"] != "1")
total = torch.ones(1)
dist.all_reduce(total)
dist.all_reduce(total, group=dist.new_group(backend="gloo"))
dist.TCPStore("127.0.0.1", port).set(f"from {rank}", "here")
store.wait(["from 0", "from 1"])
loaded = sum(torch.utils.data.DataLoader(range(4), num_workers=1))
dist.barrier()
answer(total=total.item(), loaded=loaded.item(), reached=works(plain))
dist.destroy_process_group()
"""
# torch's own listener would be on every interface.
STORE_LISTENER = """
listener = socket.create_server(("127.0.0.1", 0))
os.environ.update(STORE_FD=str(listener.fileno()), STORE_PORT=str(listener.getsockname()[1]))
print(os.environ["STORE_PORT"], flush=True)
listener.detach()
"""


@pytest.mark.parametrize("launchers", [1, 2])
def test_ranks_go_on_working_and_make_new_connections(start, server, launchers):
    first = start(STORE_LISTENER + RANK, RANK="0", TASKS=str(launchers))
    port = first.stdout.readline().decode().strip()
    apart = {CONFIG_VARIABLE: "another task's"} if launchers == 2 else {}
    second = start(RANK, RANK="1", STORE_PORT=port, TASKS=str(launchers), **apart)
    for result in map(finish, (first, second)):
        assert result.pop("cannot_stop").startswith("connections to ports from") == (launchers == 2)
        assert result == {"total": 4, "loaded": 6, "reached": False, "refused": [server.name]}
    assert server.connections == 0


def test_other_nodes_are_known_by_their_ports():
    alone = Job(os.getpid(), "NAME=value", [], [])
    several = alone._replace(store_ports=[29500], high_ports=[32768, 60999])
    ports = (80, 443, 5000, 9000, 29500, 40000)
    assert [port for port in ports if several.owns(endpoint("127.0.0.9", port))] == [29500, 40000]
    assert not any(alone.owns(endpoint("127.0.0.9", port)) for port in ports)


OWN_SOCKETS = """
kept = http.client.HTTPConnection("127.0.0.1", PORT)
kept.connect()
network.cut()
own = socket.create_server(("127.0.0.1", 0))
unix = socket.create_server(f"\\0autofit-{os.getpid()}", family=socket.AF_UNIX)
clients = {
    "own": lambda: socket.create_connection(own.getsockname()),
    "unix": lambda: socket.socket(socket.AF_UNIX).connect(unix.getsockname()),
    "kept": lambda: kept.request("GET", "/kept"),
    "plain": plain,
    "by name": lambda: socket.socket().connect(("localhost", PORT)),
    "compiled": compiled,
    "program": program,
}
answer(working=[name for name, client in clients.items() if works(client)])
"""


def test_without_the_kernel_only_python_is_refused_and_it_says_so(start, server):
    assert finish(start(OLD_KERNEL + OWN_SOCKETS)) == {
        "working": ["own", "unix", "compiled", "program"],
        "refused": [server.name],
        "cannot_stop": "connections by compiled code and by other programs",
    }
    assert server.paths == ["/compiled", "/program"]


CONFINE = """
import os, sys
from autofit.probe.config import ProbeConfig, CONFIG_VARIABLE
from autofit.run.sandbox import entry

config = ProbeConfig.load(os.environ[CONFIG_VARIABLE])
try:
    os.environ.update(entry.confine(config.sandbox, config.scratch, config.scratch))
except OSError:
    sys.exit(77)
os.rename(config.scratch + "/boot.py", config.scratch + "/sitecustomize.py")
os.execve(sys.argv[1], sys.argv[1:], {**os.environ, "PYTHONPATH": os.environ["PYTHONPATH"] + ":" + config.scratch})
"""


@pytest.mark.parametrize("tier", ["overlay", "landlock", "python"])
def test_it_holds_beside_the_probe_in_each_tier_without_privileges(tmp_path, start, server, tier):
    if tier == "landlock" and not landlock.version():
        pytest.skip("this kernel has no Landlock")
    records, scratch, home = (str(tmp_path / name) for name in ("records", "scratch", "home"))
    sandbox = Confinement(tier=tier, home=home, writable=["/dev", "/proc", "/sys", records, scratch])
    for folder in (records, scratch, sandbox.layers if tier == "overlay" else sandbox.shadow()):
        os.makedirs(folder)
    config = ProbeConfig(records=records, scratch=scratch, scan_cache="", owner_pid=os.getpid(), sandbox=sandbox)
    config.save(str(tmp_path / "plan.json"))
    shutil.copy(tmp_path / "probe/_autofit_probe/boot.py", scratch)
    wrapper = [sys.executable, "-c", CONFINE]
    if os.getuid() == 0 and shutil.which("setpriv"):
        wrapper += [shutil.which("setpriv"), "--bounding-set=-all", "--inh-caps=-all"]
    process = start(OWN_SOCKETS, wrapper)
    if process.wait(60) == 77:
        pytest.skip(f"no {tier} here")
    assert finish(process) == {"working": ["own", "unix"], "refused": [server.name], "cannot_stop": ""}
    assert server.paths == []


@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGKILL])
def test_the_gate_ends_with_the_rank(start, number):
    rank = start("import time\nnetwork.cut()\nanswer()\ntime.sleep(60)")
    rank.stdout.readline()
    (gate,) = psutil.Process(rank.pid).children()
    rank.send_signal(number)
    deadline = time.monotonic() + 10
    try:
        while gate.status() != psutil.STATUS_ZOMBIE:
            assert time.monotonic() < deadline
            time.sleep(0.02)
    except psutil.NoSuchProcess:
        pass
