"""Reading and comparing checkpoints with numpy alone, and without running anything that they contain."""
