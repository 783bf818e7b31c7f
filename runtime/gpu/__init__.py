"""From a plan to launches: finding kernels, compiling them, and the live device."""
