"""Runs as each test interpreter starts, and has `fork_server.py` fork the program if that would make no difference.

Importing JAX is most of a short program's time. So this process, whoever started it, hands its arguments, variables and
descriptors to a server that has imported JAX. Then it stands in for the fork: it passes signals on, and ends as that
did. Wherever a fork might differ, `start` returns, and Python goes on as ever.

It runs on Python 3.10, and imports only what is built in or loaded already.
"""

import _signal
import _socket
import marshal
import os
import sys

TURNS_VARIABLE = "TEST_FORKS"
"""Names a file beside the servers' sockets, which counts a test's forks. Without it nothing is forked.

It does not start with JAXCACHE_, since `doctor` takes those from its programs.
"""
LISTENER_VARIABLE = "TEST_FORKS_LISTENER"

# Importing JAX only notes these, so a fork can set them, and they need no server of their own.
LATE_SETTINGS = {
    "JAX_COMPILATION_CACHE_DIR": str,
    "JAX_COMPILATION_CACHE_MAX_SIZE": int,
    "JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS": float,
    "JAX_DISABLE_MOST_OPTIMIZATIONS": {"0": False, "1": True}.__getitem__,
}
# A program that differs in these gets a server of its own. The server refuses one that differs in anything else that
# Python read while it imported JAX.
_EARLY_VARIABLES = ("JAX_", "PYTHON", "LANG", "LC_", "LD_", "GLIBC_", "MALLOC_", "OPENBLAS_", "TF_", "TZ")
_EARLY_PACKAGES = {"jax", "jax_plugins", "zstandard", "filelock", "etils"}
_INHERITED = ("Umask", "Uid", "Gid", "Groups", "SigBlk", "SigIgn", "Cap", "Cpus_allowed")

NUMBER_BYTES = 8


def read(path):
    with open(path, errors="replace") as file:
        return file.read()


def top_names(folder):
    """What could be imported from a folder."""
    return {name.partition(".")[0] for name in os.listdir(folder)} if os.path.isdir(folder) else set()


def late_settings():
    return {name.lower(): parse(os.environ[name]) for name, parse in LATE_SETTINGS.items() if name in os.environ}


def send_number(connection, number):
    connection.sendall(number.to_bytes(NUMBER_BYTES, "little", signed=True))


def receive_number(connection):
    """None if the other side has gone."""
    try:
        data = connection.recv(NUMBER_BYTES, _socket.MSG_WAITALL)
    except ConnectionError:
        return None
    return int.from_bytes(data, "little", signed=True) if data else None


def _imported_by(source):
    """The words of each statement that has `import` in it."""
    lines = (line.replace(",", " ").replace(".", " ").split() for line in source.replace(";", "\n").splitlines())
    return {word for words in lines if "import" in words for word in words}


def _will_import_jax():
    """False too for a program that may change jaxlib before JAX sees it, or that looks at its parent."""
    first, *rest = sys.orig_argv[1:]
    if '"config": {"' in os.environ.get("JAXCACHE_PARENT", ""):  # The hooks hide those variables from the import.
        return False
    if first == "-m":
        return rest[0] == "pytest"
    if os.path.basename(first) == "sitecustomize.py":
        return "remote" not in rest[0]  # A worker, and not the helper that talks to a bucket.
    source = rest[0] if first == "-c" else read(first)
    if "import jaxlib" in source or "getppid" in source + str(os.environ):
        return False
    imported = _imported_by(source)
    beside = (os.path.join(os.path.dirname(first), f"{name}.py") for name in imported)
    return "jax" in imported or any(os.path.isfile(path) and "jax" in _imported_by(read(path)) for path in beside)


def _is_ordinary(turns):
    """Not another user's, nor with a terminal or a process group of its own, as in a test of signals."""
    is_the_tests = os.stat(turns).st_uid == os.geteuid() and os.path.basename(turns).startswith(f"{os.getpgrp()}-")
    return is_the_tests and not any(map(os.isatty, range(3)))


def _stamps(folder):
    """Of the sources that a server would import from it. A test may edit them between two programs."""
    for name in sorted(_EARLY_PACKAGES):
        paths = [f"{within}/{file}" for within, _, files in os.walk(f"{folder}/{name}") for file in files]
        for path in sorted([f"{folder}/{name}.py", *paths]):
            if path.endswith(".py") and os.path.exists(path):
                yield path, (status := os.stat(path)).st_mtime_ns, status.st_size


def _choose_server(turns):
    """The path of its socket, and the environment that it is started with."""
    added = [os.path.abspath(path) for path in os.environ.get("PYTHONPATH", "").split(os.pathsep) if path]
    if any("sitecustomize" in top_names(path) and "jaxcache_cli" not in path for path in added):
        raise ValueError("it has start-up code of its own")
    early_folders = [path for path in added if top_names(path) & _EARLY_PACKAGES]
    environment = {name: value for name, value in os.environ.items() if name not in LATE_SETTINGS}
    environment["PYTHONPATH"] = os.pathsep.join(early_folders)
    identity = [
        sys.prefix,
        sorted(item for item in environment.items() if item[0].startswith(_EARLY_VARIABLES)),
        [list(_stamps(path)) for path in early_folders],
        [line for line in read("/proc/self/status").splitlines() if line.startswith(_INHERITED)],
        read("/proc/self/limits"),
    ]
    # Forks of one server share its hash seed and its addresses, which would hide a key that depends on those.
    with open(turns, "ab", buffering=0) as file:
        file.write(b".")
        turn = 0 if early_folders else file.tell() % 2
    digest = int.from_bytes(repr(identity).encode(), "little") % (2**64 - 59)
    return f"{os.path.dirname(turns)}/{digest:x}-{turn}", environment


def _start_server(address, environment):
    """Unless there is one. One that could not import JAX in silence has left a socket that refuses everybody."""
    listener = _socket.socket(_socket.AF_UNIX)
    try:
        listener.bind(address)
    except OSError:
        return listener.close()
    listener.listen(64)
    if child := os.fork():
        os.waitpid(child, 0)
        return listener.close()
    try:
        os.setsid()
        if not os.fork():
            os.chdir("/")
            for descriptor in set(_open_descriptors()) - {listener.fileno()}:
                os.close(descriptor)
            # Python's streams then assume no more of a fork's files than a pipe allows.
            os.pipe(), os.dup2(1, 2), os.set_inheritable(0, True), os.set_inheritable(1, True)
            os.set_inheritable(listener.fileno(), True)
            environment[LISTENER_VARIABLE] = str(listener.fileno())
            os.execve(sys.executable, [sys.executable, "-m", "fork_server"], environment)
    finally:
        os._exit(0)


def _open_descriptors():
    return [int(name) for name in os.listdir("/proc/self/fd") if os.path.exists(f"/proc/self/fd/{name}")]


def _ask(connection):
    _signal.pthread_sigmask(_signal.SIG_BLOCK, _signal.valid_signals())  # Until there is a fork to pass them to.
    descriptors = list(filter(os.get_inheritable, _open_descriptors()))
    request = {name: getattr(sys, name) for name in ("argv", "orig_argv", "path", "executable")}
    request |= {"environment": dict(os.environ), "folder": os.getcwd(), "descriptors": descriptors}
    data = marshal.dumps(request)
    rights = b"".join(each.to_bytes(4, sys.byteorder) for each in descriptors)
    connection.sendmsg([len(data).to_bytes(NUMBER_BYTES, "little")], [(_socket.SOL_SOCKET, _socket.SCM_RIGHTS, rights)])
    connection.sendall(data)
    return receive_number(connection)


def _pass_on(number, pid):
    try:
        os.kill(pid, number)
    except ProcessLookupError:
        return


def _stand_in(connection, pid, mask):
    """Never returns. If this process is killed, the server kills the fork."""
    for descriptor in set(_open_descriptors()) - {2, connection.fileno()}:
        os.close(descriptor)
    for number in _signal.valid_signals() - {_signal.SIGKILL, _signal.SIGSTOP}:
        _signal.signal(number, lambda number, _: _pass_on(number, pid))
    _signal.pthread_sigmask(_signal.SIG_SETMASK, mask)
    if (status := receive_number(connection)) is None:
        os.write(2, b"the tests' fork server has died\n")
        status = 70
    if status < 0:
        import resource

        resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
        if status != -_signal.SIGKILL:
            _signal.signal(-status, _signal.SIG_DFL)
        _signal.pthread_sigmask(_signal.SIG_SETMASK, [])
        os.kill(os.getpid(), -status)
    os._exit(status)


def _fork(connection, turns):
    """The pid of the program's fork, or None."""
    if not (_will_import_jax() and _is_ordinary(turns)):
        return None
    late_settings()  # A value that does not parse is for JAX to refuse.
    address, environment = _choose_server(turns)
    _start_server(address, environment)
    connection.connect(address)
    return _ask(connection)


def start():
    if LISTENER_VARIABLE in os.environ:
        import fork_server

        fork_server.take_over()
        return
    if not (sys.stdin and sys.stdout and sys.stderr):
        return
    connection = _socket.socket(_socket.AF_UNIX)
    mask = _signal.pthread_sigmask(_signal.SIG_BLOCK, [])
    try:
        pid = _fork(connection, os.environ[TURNS_VARIABLE])
    except (OSError, ValueError, LookupError):
        pid = None
    if pid:
        _stand_in(connection, pid, mask)
    connection.close()
    _signal.pthread_sigmask(_signal.SIG_SETMASK, mask)
