"""The one lock round every use of h5py. Kernels may be compiled under it, but never the other way round."""

import threading

LOCK = threading.RLock()
