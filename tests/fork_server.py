"""Imports JAX, with no backend, and forks a program for each `fork_client.py` that asks.

A fork starts as Python would: it runs `sitecustomize`, has no frame of ours below its own, and ends through Python's
shutdown. JAX is hidden from it until it imports that, so the hooks come on as they do anywhere.
"""

import atexit
import builtins
import collections
import contextlib
import functools
import gc
import importlib.machinery
import marshal
import os
import runpy
import select
import signal
import site
import socket
import sys
import time
import types

import fork_client

_IDLE_SECONDS_PER_FORK, _MOST_IDLE_SECONDS = 5, 180
_run_module = runpy._run_module_as_main


class ImportedJax:
    """JAX's modules, and all that their import depended on. It is also the finder and loader that hands them over."""

    def __init__(self):
        self._variables, self._sought, self._exit_handlers = {}, set(), []
        given = dict(os.environ)
        with self._watching():
            import jax
        self._variables_set = dict(os.environ.items() - given.items())
        gc.collect()
        self._jax, self._spec, self._path = jax, jax.__spec__, list(sys.path)
        self._modules = {name: sys.modules.pop(name) for name in list(sys.modules) if name.partition(".")[0] == "jax"}
        self._neighbours = {name: sys.modules.get(name, "absent") for name in self._sought - {"jax"}}
        for name in fork_client.LATE_SETTINGS:
            self._variables.pop(name, None)
        sys.meta_path.insert(sys.meta_path.index(importlib.machinery.PathFinder), self)

    @contextlib.contextmanager
    def _watching(self):
        read, register = type(os.environ).__getitem__, atexit.register

        def note_variable(environment, name):
            self._variables.setdefault(name, os.environb._data.get(os.fsencode(name)))
            return read(environment, name)

        def hold_back(function, *arguments):
            """JAX's handlers must run before those that the program registered ahead of its import."""
            if not str(function.__module__).startswith("jax."):
                return register(function, *arguments)
            self._exit_handlers.append((function, *arguments))
            return function

        finder = types.SimpleNamespace(find_spec=lambda name, *_: self._sought.add(name.partition(".")[0]))
        type(os.environ).__getitem__, atexit.register = note_variable, hold_back
        sys.meta_path.insert(0, finder)
        yield
        sys.meta_path.remove(finder)
        type(os.environ).__getitem__, atexit.register = read, register

    def differences(self, environment, path):
        """What would have made the import go another way."""
        now = {name: os.fsencode(environment[name]) if name in environment else None for name in self._variables}
        found = {name for name, value in self._variables.items() if now[name] != value}
        return found.union(*(fork_client.top_names(each) & self._sought for each in path if each not in self._path))

    def find_spec(self, name, *_):
        if name != "jax":
            return None
        spec = importlib.machinery.ModuleSpec(name, self, origin=self._spec.origin)
        spec.submodule_search_locations = self._spec.submodule_search_locations
        return spec

    def create_module(self, _):
        return self._jax

    def exec_module(self, jax):
        blocked = {name for name in self._neighbours if sys.modules.get(name, "absent") is not self._neighbours[name]}
        if changed := self.differences(os.environ, [each or "." for each in sys.path]) | blocked:
            os.write(2, f"the program changed {changed} before importing JAX, so it needs a real start\n".encode())
            os._exit(70)
        sys.meta_path.remove(self)
        sys.modules.update(self._modules)
        jax.__spec__ = self._spec
        os.environ.update(self._variables_set)
        for handler in self._exit_handlers:
            atexit.register(*handler)
        for name, value in fork_client.late_settings().items():
            if name in jax.config.values:
                jax.config.update(name, value)


def _import_in_silence():
    """A fork would not repeat what the import prints, nor have a thread that it starts."""
    printed, output = os.pipe()
    os.dup2(output, 1), os.dup2(output, 2)
    imported = ImportedJax()
    sys.stdout.flush()
    if select.select([printed], [], [], 0)[0] or len(os.listdir("/proc/self/task")) > 1:
        os._exit(1)
    return imported


def _first_on_path(request):
    first = request["orig_argv"][1]
    script = os.path.realpath(os.path.join(request["folder"], first))
    return {"-c": "", "-m": request["folder"]}.get(first, os.path.dirname(script))


def _whole_path(request):
    return [_first_on_path(request) or request["folder"], *request["path"]]


def _receive(connection):
    """A request and its descriptors. The first is None if its client has been killed."""
    size, descriptors, *_ = socket.recv_fds(connection, fork_client.NUMBER_BYTES, 250)
    with contextlib.suppress(OSError, EOFError):
        return marshal.loads(connection.recv(int.from_bytes(size, "little"), socket.MSG_WAITALL)), descriptors
    return None, descriptors


@contextlib.contextmanager
def _hearing_only_of_children():
    """Yields a descriptor that becomes readable when one has ended."""
    news, wake = os.pipe2(os.O_NONBLOCK)
    signal.signal(signal.SIGCHLD, lambda *_: None), signal.set_wakeup_fd(wake, warn_on_full_buffer=False)
    mask = signal.pthread_sigmask(signal.SIG_SETMASK, signal.valid_signals() - {signal.SIGCHLD})
    yield news
    signal.signal(signal.SIGCHLD, signal.SIG_DFL), signal.set_wakeup_fd(-1)
    signal.pthread_sigmask(signal.SIG_SETMASK, mask)


def _report_ends(forks, ready):
    for pid, connection in list(forks.items()):
        if is_abandoned := connection in ready:
            os.kill(pid, signal.SIGKILL)
        has_ended, status = os.waitpid(pid, 0 if is_abandoned else os.WNOHANG)
        if has_ended:
            with forks.pop(pid), contextlib.suppress(OSError):
                fork_client.send_number(connection, os.waitstatus_to_exitcode(status))


def _serve(listener, imported, news):
    """Returns only in a fork, with its request and its descriptors. The longer it is of use, the longer it waits."""
    address, forks, count, busy_at = listener.getsockname(), {}, 1, time.monotonic()
    while os.path.exists(address):
        ready = select.select([listener, news, *forks.values()], [], [], 1)[0]
        if news in ready:
            os.read(news, 4096)
        _report_ends(forks, ready)
        if listener in ready:
            connection, pid = listener.accept()[0], None
            request, descriptors = _receive(connection)
            if request and not imported.differences(request["environment"], _whole_path(request)):
                if not (pid := os.fork()):
                    # From here, so that a client which hears nothing knows that no fork runs.
                    fork_client.send_number(connection, os.getpid())
                    for each in (listener, connection, *forks.values()):
                        each.close()
                    return request, descriptors
                forks[pid], count = connection, count + 1
            for descriptor in descriptors:
                os.close(descriptor)
            if not pid:
                connection.close()
        if ready or forks:
            busy_at = time.monotonic()
        elif time.monotonic() - busy_at > min(count * _IDLE_SECONDS_PER_FORK, _MOST_IDLE_SECONDS):
            os.unlink(address)
    _report_ends(forks, list(forks.values()))
    os._exit(0)


def _take_descriptors(received, numbers):
    spare = max(*received, *numbers) + 1
    for place, descriptor in enumerate(received):
        os.dup2(descriptor, spare + place)
    os.closerange(0, spare)
    for place, number in enumerate(numbers):
        os.dup2(spare + place, number)
    os.closerange(spare, 1 << 16)


def _become(request):
    """Do what Python does before it runs a program, and return a built-in that runs it."""
    os.chdir(request["folder"])
    os.environ.clear()
    os.environ.update(request["environment"])
    sys.argv, sys.orig_argv, sys.executable = request["argv"], request["orig_argv"], request["executable"]
    sys.path[:] = request["path"]
    for name in (__name__, "sitecustomize"):
        sys.modules.pop(name, None)
    site.execsitecustomize()
    sys.path.insert(0, _first_on_path(request))
    first, namespace = sys.orig_argv[1], vars(sys.modules["__main__"])
    if first == "-m":
        return functools.partial(_run_module, sys.orig_argv[2])
    if first == "-c":
        return functools.partial(builtins.exec, compile(sys.orig_argv[2], "<string>", "exec"), namespace)
    path = os.path.join(os.getcwd(), first)
    namespace.update(__file__=path, __cached__=None, __loader__=importlib.machinery.SourceFileLoader("__main__", path))
    with open(path, "rb") as file:
        return functools.partial(builtins.exec, compile(file.read(), path, "exec"), namespace)


class _Main:
    """Takes the place of the function that Python calls for `-m`."""

    @property
    def __call__(self):
        """A property has returned by the time that its value is called, which keeps our frames off the stack."""
        runpy._run_module_as_main = _run_module
        del sys.path[0]
        listener = socket.socket(fileno=int(os.environ.pop(fork_client.LISTENER_VARIABLE)))
        imported = _import_in_silence()
        with _hearing_only_of_children() as news:
            request, descriptors = _serve(listener, imported, news)
        _take_descriptors(descriptors, request["descriptors"])
        # Built-ins alone, which call the program and ignore the arguments that are meant for runpy.
        return functools.partial("{0[program]}".format, collections.defaultdict(_become(request)))


def take_over():
    runpy._run_module_as_main = _Main()
