"""Run functions in a child Python process.

Triton chooses between compiling and interpreting when it is imported, and TensorRT can abort the whole
process, so both run in children. Unlike `multiprocessing`, this sets the child's environment and never
imports the user's main script again.
"""

import gc
import os
import pickle
import subprocess
import sys
import tempfile
import threading
import traceback
import weakref
from collections.abc import Callable, Mapping
from pkgutil import resolve_name
from typing import IO, Any, Self

from deploycc.errors import DeployccError


class Worker:
    """One child process that serves calls one at a time, until closed."""

    def __init__(self, name: str, environment: Mapping[str, str]) -> None:
        self._name = name
        self._lock = threading.Lock()
        self._log = tempfile.TemporaryFile()  # noqa: SIM115 (lives as long as the child)
        self._process = subprocess.Popen(
            [sys.executable, "-P", "-c", "from deploycc.worker import serve; serve()"],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=self._log,
            env={**os.environ, "PYTHONPATH": os.pathsep.join(sys.path), **environment},
        )
        self.close = weakref.finalize(self, _stop, self._process, self._log)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def kill(self) -> None:
        """Make the call in progress fail. Any thread may do this."""
        self._process.kill()

    def call(self, function: str, *args: Any, progress: Callable[[str], None] | None = None) -> Any:
        """Call `module:function` in the child. If `progress` is given, the function gets it as a keyword."""
        requests, replies = self._process.stdin, self._process.stdout
        assert requests and replies
        with self._lock:
            if not self.close.alive:
                raise DeployccError(f"{self._name} was stopped by an interrupted call. Load the bundle again.")
            try:
                _send(requests, (function, args, progress is not None))
                kind, value = pickle.load(replies)
                while kind == "progress" and progress:
                    progress(value)
                    kind, value = pickle.load(replies)
            except (EOFError, BrokenPipeError):
                status = self._process.wait()
                self._log.seek(0)
                last_words = "\n".join(self._log.read().decode(errors="replace").splitlines()[-8:])
                raise DeployccError(f"{self._name} crashed with status {status}.\n{last_words}") from None
            except BaseException:
                self.close()  # The reply is still to come, and the next call would take it for its own.
                raise
        if kind == "error":
            raise value
        return value


def _stop(process: "subprocess.Popen[bytes]", log: IO[bytes]) -> None:
    process.kill()
    process.communicate()
    log.close()


def _send(pipe: IO[bytes], message: object) -> None:
    pickle.dump(message, pipe)
    pipe.flush()


def serve() -> None:
    """The child's main loop."""
    gc.set_threshold(50_000)  # Triton makes millions of short-lived objects.
    replies = os.fdopen(os.dup(1), "wb")
    os.dup2(2, 1)  # Whatever libraries print must not end up among the replies.
    while sys.stdin.buffer.peek(1):  # type: ignore[union-attr]
        function, args, reports = pickle.load(sys.stdin.buffer)
        options = {"progress": lambda text: _send(replies, ("progress", text))} if reports else {}
        try:
            _send(replies, ("result", resolve_name(function)(*args, **options)))
        except DeployccError as error:
            _send(replies, ("error", error))
        except Exception:
            _send(replies, ("error", DeployccError(f"{function} failed:\n{traceback.format_exc()}")))
