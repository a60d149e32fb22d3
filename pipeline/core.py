"""The process's one OpenVINO ``Core``.

On Linux, each ``Core`` that loads the CPU plugin gives its thread a new stack for signal handlers,
and restores the previous stack when it is destroyed. If two are destroyed out of order, a freed
stack is restored, and the next signal crashes the program.
"""

import openvino as ov

CORE = ov.Core()
