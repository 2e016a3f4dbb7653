"""The request loop of `qulymph serve`, on standard input and output.

No port is opened, so only the QuPath that started the process can reach it. The plugin cancels a
request by killing the process.
"""

import logging
import os
import queue
import sys
import threading
import time
import traceback
from contextlib import suppress
from logging.handlers import BufferingHandler
from typing import Any, BinaryIO, Self, TextIO

from msgspec.structs import replace

from qulymph.backend import protocol
from qulymph.backend.handlers import RequestHandler
from qulymph.backend.warm_up import WARM_UP_STEPS
from qulymph.errors import OutOfMemoryError, QulymphError, is_out_of_memory
from qulymph.pipeline.result import logger as result_logger
from qulymph.qupath.gateway import Callback, CallbackError, CallbackResult, Message

_IDLE_TIMEOUT_SECONDS = 20 * 60
"""The process exits after this long without a request, to release its memory."""
_MAP_IDLE_TIMEOUT_SECONDS = 2 * 60 * 60
"""A cell map that was used within this time keeps the process alive."""
_VERSION_MISMATCH = (
    "qulymph's menu and its Python are different versions; run the qulymph installer again, "
    "then restart QuPath."
)


class Connection:
    """Sends messages to the plugin, and queues the lines that it sends."""

    def __init__(self, output_stream: TextIO) -> None:
        self._output_stream = output_stream
        self._output_lock = threading.Lock()
        self._input_lines: queue.Queue[bytes] = queue.Queue()

    @classmethod
    def from_standard_streams(cls) -> Self:
        """Take exclusive use of standard input and output, and start reading."""
        # Libraries and Java also print, so their output is redirected to standard error.
        connection = cls(os.fdopen(os.dup(1), "w", encoding="ascii"))
        os.dup2(2, 1)
        # On Windows, loading a library can hang while a thread blocks on descriptor 0 itself.
        input_stream = os.fdopen(os.dup(0), "rb")
        os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
        threading.Thread(target=connection._queue_lines, args=[input_stream], daemon=True).start()
        return connection

    def _queue_lines(self, input_stream: BinaryIO) -> None:
        for line in input_stream:
            self._input_lines.put(line)
        os._exit(0)  # QuPath has exited. Every file is written atomically, so none is corrupted.

    def read_line(self, timeout_seconds: float) -> bytes | None:
        """Return the plugin's next line, or None if none arrives within `timeout_seconds`."""
        try:
            return self._input_lines.get(timeout=timeout_seconds)
        except queue.Empty:
            return None

    def has_pending_line(self) -> bool:
        """Return whether `read_line` would return at once."""
        return not self._input_lines.empty()

    def send_message(self, message: Message) -> None:
        """Write `message` as one line. Thread-safe."""
        with self._output_lock:
            print(protocol.encode_message(message), file=self._output_stream, flush=True)

    def report_progress(self, stage: str, done: int, total: int) -> None:
        """Send a `ProgressEvent`."""
        self.send_message(protocol.ProgressEvent(str(stage), done, total))

    def send_callback(self, callback: Callback) -> Any:
        """Send `callback`, wait for the plugin to execute it, and return its value."""
        self.send_message(callback)
        match protocol.decode_message(self._input_lines.get()):
            case CallbackResult(value):
                return value
            case CallbackError(error):
                raise QulymphError(error)
            case message:
                raise TypeError(f"Expected the result of {callback!r}, but received {message!r}.")


class Server:
    """Answers one request at a time, once the handshake has succeeded."""

    def __init__(self, connection: Connection) -> None:
        self._connection = connection
        self._handler = RequestHandler(connection.send_callback, connection.report_progress)
        self._log_buffer = BufferingHandler(sys.maxsize)
        self._is_version_verified = False

    def run_until_idle(self) -> None:
        """Answer requests until neither the plugin nor a cell map has been used for a while."""
        self._log_buffer.setLevel(logging.WARNING)
        logging.getLogger("qulymph").addHandler(self._log_buffer)
        # The tracebacks of slides that fail unexpectedly go to QuPath's log.
        result_logger.setLevel(logging.DEBUG)
        result_logger.addHandler(logging.StreamHandler())
        while True:
            line = self._connection.read_line(_IDLE_TIMEOUT_SECONDS)
            if line is not None:
                self._answer_request(line)
            elif not self._is_map_in_use():
                return

    def _is_map_in_use(self) -> bool:
        map_server = self._handler.map_server
        if map_server is None:
            return False
        return time.monotonic() - map_server.last_used < _MAP_IDLE_TIMEOUT_SECONDS

    def _answer_request(self, line: bytes) -> None:
        self._log_buffer.flush()
        response = self._compute_response(line)
        warnings = list(dict.fromkeys(record.getMessage() for record in self._log_buffer.buffer))
        if isinstance(response, protocol.MessageResponse):
            response = replace(response, message="\n\n".join([response.message, *warnings]))
        elif warnings:
            self._connection.send_message(protocol.WarningEvent(warnings))
        self._connection.send_message(response)

    def _compute_response(self, line: bytes) -> protocol.Response:
        request = None
        try:
            request = self._decode_request(line)
            return self._handler.handle_request(request)
        except QulymphError as error:
            return protocol.ErrorResponse(str(error))
        except Exception as error:
            traceback.print_exc()  # The plugin copies standard error to QuPath's log.
            if is_out_of_memory(error):
                image = getattr(request, "image", None)
                subject = image.name if image else "this command"
                return protocol.ErrorResponse(str(OutOfMemoryError(subject)))
            return protocol.ErrorResponse(
                f"Something went wrong ({error!r}); View > Show log has the details."
            )

    def _decode_request(self, line: bytes) -> Message:
        """Decode `line`. Raises `QulymphError` unless a handshake of this version came first."""
        try:
            request = protocol.decode_message(line)
        except ValueError:
            if self._is_version_verified:
                raise
            raise QulymphError(_VERSION_MISMATCH) from None
        if isinstance(request, protocol.HandshakeRequest):
            self._is_version_verified = request.protocol_version == protocol.PROTOCOL_VERSION
        if not self._is_version_verified:
            raise QulymphError(_VERSION_MISMATCH)
        return request


def _warm_up(connection: Connection) -> None:
    """Run WARM_UP_STEPS until the first request arrives. The plugin starts this process early."""
    for step in WARM_UP_STEPS:
        if connection.has_pending_line():
            return
        # A request that needs the step repeats it, and reports the error.
        with suppress(Exception):
            step()


def serve() -> None:
    """Serve the plugin until standard input closes or the idle timeout expires, then exit."""
    connection = Connection.from_standard_streams()
    _warm_up(connection)
    Server(connection).run_until_idle()
    os._exit(0)  # A normal exit would wait for the threads of Java and other libraries.
