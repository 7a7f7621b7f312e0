"""The limits on memory and time that the process of _template_worker.py puts on itself, for each system.

A timer that runs out ends the process, also in the middle of one long operation.
"""

import signal
import sys

if sys.platform == "win32":
    import ctypes
    import faulthandler
    import struct

    _JOB_LIMITS, _PROCESS_MEMORY = 9, 0x100  # JobObjectExtendedLimitInformation, and its flag
    _PATIENCE = 4  # this timer also counts the time that other programs take

    def confine(memory_bytes: int) -> None:
        signal.signal(signal.SIGINT, signal.SIG_IGN)  # Ctrl-C reaches all processes of a console
        system = ctypes.WinDLL("kernel32", use_last_error=True)
        system.CreateJobObjectW.restype = system.GetCurrentProcess.restype = ctypes.c_void_p
        job = ctypes.c_void_p(system.CreateJobObjectW(None, None))
        # LimitFlags and ProcessMemoryLimit, at their places in the 64-bit structure.
        limits = struct.pack("<16xI92xQ24x", _PROCESS_MEMORY, memory_bytes)
        if not (
            system.SetInformationJobObject(job, _JOB_LIMITS, limits, len(limits))
            and system.AssignProcessToJobObject(job, ctypes.c_void_p(system.GetCurrentProcess()))
        ):
            raise ctypes.WinError(ctypes.get_last_error())

    def start_timer(seconds: float) -> None:
        faulthandler.dump_traceback_later(_PATIENCE * seconds, file=sys.stdout, exit=True)

    def stop_timer() -> None:
        faulthandler.cancel_dump_traceback_later()

    def ran_out_of_time(status: int, output: bytes) -> bool:
        return output.startswith(b"Timeout")

else:
    import resource

    def _least_accepted(kind: int) -> int:
        """macOS refuses a limit below the address space in use, of which its libraries take many GB."""
        hard = resource.getrlimit(kind)[1]
        refused, accepted = 0, 1 << 47
        while accepted - refused > 1 << 24:
            middle = (refused + accepted) // 2
            try:
                resource.setrlimit(kind, (middle, hard))
                accepted = middle
            except ValueError:
                refused = middle
        return accepted

    def confine(memory_bytes: int) -> None:
        signal.signal(signal.SIGPROF, signal.SIG_DFL)
        resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
        kind = resource.RLIMIT_DATA
        if sys.platform == "darwin":
            kind = resource.RLIMIT_AS
            memory_bytes = _least_accepted(kind) + 4 * memory_bytes  # its allocator reserves in large steps
        elif 0 <= resource.getrlimit(kind)[0] <= memory_bytes:
            return
        resource.setrlimit(kind, (memory_bytes, memory_bytes))

    def start_timer(seconds: float) -> None:
        # It counts processor time, so a busy machine does not trip it.
        signal.setitimer(signal.ITIMER_PROF, seconds)

    def stop_timer() -> None:
        signal.setitimer(signal.ITIMER_PROF, 0)

    def ran_out_of_time(status: int, output: bytes) -> bool:
        return status == -signal.SIGPROF
