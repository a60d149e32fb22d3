"""Reading and editing any OpenVINO graph: its nodes, and its compressed weights."""
