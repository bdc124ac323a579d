"""The kernel object: specialises on the arguments, traces, and hands over to the GPU or the simulator."""
