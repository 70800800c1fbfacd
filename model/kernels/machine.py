"""The compiled library and its threads. ctypes releases the GIL for each call."""

import ctypes
import logging
import threading
import weakref
from ctypes import POINTER, c_bool, c_int, c_void_p
from functools import cache
from pathlib import Path

from model.kernels import layout
from model.kernels.build import BuildError, build_library

logger = logging.getLogger(__name__)


def open_library(path: Path) -> ctypes.CDLL:
    try:
        library = ctypes.CDLL(str(path))
    except OSError as error:
        raise BuildError(f"{error}; delete that file, or set BRIDLE_KERNEL_CACHE to another folder") from None
    library.bridle_open.argtypes, library.bridle_open.restype = [c_int], c_void_p
    library.bridle_close.argtypes, library.bridle_close.restype = [c_void_p], None
    library.bridle_step.argtypes = [c_void_p, POINTER(layout.Network), POINTER(layout.Step)]
    library.bridle_multiply.argtypes = [c_void_p, POINTER(layout.Matrix), c_void_p, c_void_p, c_int]
    library.bridle_pack.argtypes = [c_void_p, POINTER(layout.Matrix), POINTER(layout.Table), c_bool]
    library.bridle_pack.restype = None
    library.bridle_survey.argtypes = [c_void_p, c_void_p, c_int, POINTER(layout.Survey), c_int]
    library.bridle_step.restype = library.bridle_multiply.restype = library.bridle_survey.restype = c_bool
    return library


@cache
def find_library() -> ctypes.CDLL | None:
    """Loads the kernels for this machine. If that fails, warns once and returns None."""
    try:
        return open_library(build_library())
    except BuildError as error:
        logger.warning(error.warning)
        return None


class Machine:
    """Runs one call at a time: the threads and the working memory are shared."""

    def __init__(self, library: ctypes.CDLL, threads: int) -> None:
        self._library, self._lock = library, threading.Lock()
        self._handle = library.bridle_open(threads)
        # Do not close it at exit, when a daemon thread may still be inside a step.
        weakref.finalize(self, library.bridle_close, self._handle).atexit = False

    def step(self, network: layout.Network, step: layout.Step) -> None:
        with self._lock:
            if not self._library.bridle_step(self._handle, network, step):
                raise MemoryError(f"no memory for a step of {step.token_count} tokens")

    def pack(self, matrix: layout.Matrix, weight: layout.Table, is_rough: bool) -> None:
        """Quantises `weight` into the matrix's panels."""
        with self._lock:
            self._library.bridle_pack(self._handle, matrix, weight, is_rough)

    def multiply(self, matrix: layout.Matrix, inputs: int, outputs: int, rows: int) -> None:
        """`inputs` and `outputs` are the addresses of contiguous float32 rows."""
        with self._lock:
            if not self._library.bridle_multiply(self._handle, matrix, inputs, outputs, rows):
                raise MemoryError(f"no memory for a product of {rows} rows")

    def survey(self, logits: int, size: int, surveys: "ctypes.Array[layout.Survey]") -> None:
        """`logits` is the address of contiguous float32 rows of `size`."""
        with self._lock:
            if not self._library.bridle_survey(self._handle, logits, size, surveys, len(surveys)):
                raise MemoryError(f"no memory to survey rows of {size} logits")
