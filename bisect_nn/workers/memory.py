"""Keeps a process small while it waits for another one."""

import ctypes
import mmap
import sys
import tempfile
from collections.abc import Iterable
from pathlib import Path

from bisect_nn.core.errors import CannotRun, full_disk_explained

_MAP_FIXED = 0x10  # Python's mmap cannot choose an address
_FILE_PREFIX = "bisect-nn-paged-"
_libc = ctypes.CDLL(None)
_libc.mmap.restype = ctypes.c_void_p
_libc.mmap.argtypes = ctypes.c_void_p, ctypes.c_size_t, ctypes.c_int, ctypes.c_int, ctypes.c_int, ctypes.c_int64
_libc.madvise.argtypes = ctypes.c_void_p, ctypes.c_size_t, ctypes.c_int


def return_freed_memory() -> None:
    """Give freed memory back to the system. glibc keeps it, and tensors of a few MB add up."""
    if hasattr(_libc, "malloc_trim"):
        _libc.malloc_trim(0)


def move_to_a_file(buffers: Iterable[tuple[int, int]], folder: Path) -> None:
    """Back these buffers, each an address and a length, with a file. Their addresses and contents stay."""
    if sys.platform != "linux":
        return
    with full_disk_explained(), tempfile.NamedTemporaryFile(dir=folder, prefix=_FILE_PREFIX) as file:
        for address, length in buffers:
            start, offset = address + -address % mmap.PAGESIZE, file.tell()
            if (size := (address + length - start) // mmap.PAGESIZE * mmap.PAGESIZE) > 0:
                file.write((ctypes.c_char * size).from_address(start))
                file.flush()
                access, kind = mmap.PROT_READ | mmap.PROT_WRITE, mmap.MAP_SHARED | _MAP_FIXED
                if _libc.mmap(start, size, access, kind, file.fileno(), offset) != start:
                    raise CannotRun(f"A file in {folder} cannot be mapped into memory. Point TMPDIR at a local disk.")


def page_out_moved() -> None:
    """Drop the moved pages from memory. They come back when next touched, with all that was written into them."""
    # The kernel's list, since a buffer may have been freed, and this would wipe other memory at its address.
    mappings = Path("/proc/self/maps").read_bytes().splitlines() if sys.platform == "linux" else []
    for addresses, access, *_ in (line.split() for line in mappings if _FILE_PREFIX.encode() in line):
        start, end = (int(each, 16) for each in addresses.split(b"-"))
        if access.endswith(b"s"):
            _libc.madvise(start, end - start, mmap.MADV_DONTNEED)
