"""The process's one OpenVINO ``Core``.

On Linux, each ``Core`` that loads the CPU plugin gives its thread a new stack for signal handlers,
and puts the earlier one back when it goes. If two go in the wrong order, that one has been freed,
and the next signal ends the program.
"""

import openvino as ov

CORE = ov.Core()
