"""On the path of the programs that tests start, which would otherwise spend much of their imports on two things.

One is garbage collection. The other is transformers, which torchmetrics imports unless it is too old: the metadata
beside this file says that it is. A program that uses transformers must run without this folder.
"""

import gc

gc.set_threshold(200_000)
