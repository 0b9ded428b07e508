"""Starting numba while the main thread creates sessions and runs FP32."""

import numpy as np

from trtcalib.parallel import get_cpu_count, run_in_background


def start_kernel_preload() -> None:
    """Import numba and initialize its compiler in a background thread, if there is a second CPU."""
    if get_cpu_count() > 1:
        run_in_background(_load_first_kernel)


def _load_first_kernel() -> None:
    from trtcalib.stats.kernels.histogram import compute_initial_density

    compute_initial_density(np.ones(1, np.float32))
