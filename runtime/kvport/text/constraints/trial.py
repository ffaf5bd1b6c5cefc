"""Compiles the grammar on its input, as the child process of `limits.py`, and exits with 0 if that ends.

Its arguments are the folder that holds llguidance, and the limits: CPU seconds, bytes of memory and bytes of stack.
"""

import os
import sys
import threading
import time


def _peak_memory() -> int:
    """Return the most bytes that this process has held, or 0 on Windows, where time alone limits it."""
    if sys.platform == "win32":
        return 0
    if sys.platform == "linux":  # There, getrusage starts from the parent's figure.
        with open("/proc/self/status", "rb") as status:
            return int(status.read().partition(b"VmHWM:")[2].split()[0]) << 10
    import resource

    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss << (0 if sys.platform == "darwin" else 10)


def main() -> None:
    """Compile the grammar in a thread, and exit with 1 as soon as that passes a limit."""
    sys.path.append(sys.argv[1])
    from llguidance import LLMatcher

    seconds, memory, stack = map(int, sys.argv[2:])
    if sys.platform != "win32":
        import resource

        resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    lark = sys.stdin.buffer.read().decode()
    print(_peak_memory(), flush=True)  # Any output tells the parent that the trial began.
    threading.stack_size(stack)
    compiling = threading.Thread(target=LLMatcher.validate_grammar_with_warnings, args=(lark,))
    compiling.start()
    while compiling.is_alive():
        compiling.join(0.005)
        if time.process_time() > seconds or _peak_memory() > memory:
            os._exit(1)
    os._exit(0)


if __name__ == "__main__":
    main()
