"""Module hooks, the compiler's stance and patches to torch belong to the whole process, so traces take turns."""

import threading

ONE_AT_A_TIME = threading.RLock()
