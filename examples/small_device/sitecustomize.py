"""For the demo: makes the device as small as $DEMO_TENSOR_BYTES, so that a job really runs out of memory.

On a GPU it caps torch's allocator. A CPU has nothing to cap, so there it counts the tensors that operations return.
"""

import os
import sys
import weakref


def shrink(limit: int) -> None:
    import torch
    from torch.utils._python_dispatch import TorchDispatchMode
    from torch.utils._pytree import tree_leaves

    if torch.cuda.is_available():
        torch.cuda.set_per_process_memory_fraction(limit / torch.cuda.mem_get_info()[1])
        return

    class Counter(TorchDispatchMode):
        def __init__(self) -> None:
            super().__init__()
            self.sizes: dict[int, int] = {}
            self.live = 0

        def release(self, key: int) -> None:
            self.live -= self.sizes.pop(key)

        def __torch_dispatch__(self, operation, types, args=(), kwargs=None):  # type: ignore[no-untyped-def]
            result = operation(*args, **(kwargs or {}))
            for storage in (leaf.untyped_storage() for leaf in tree_leaves(result) if type(leaf) is torch.Tensor):
                if id(storage) not in self.sizes:
                    self.sizes[id(storage)] = storage.nbytes()
                    self.live += storage.nbytes()
                    weakref.finalize(storage, self.release, id(storage))
            if self.live > limit:
                raise MemoryError(f"out of memory: the tensors need more than the device's {limit >> 20} MiB")
            return result

    Counter().__enter__()


if "DEMO_TENSOR_BYTES" in os.environ and "train.py" in sys.orig_argv[1:3]:  # the script, and not its launcher
    shrink(int(os.environ["DEMO_TENSOR_BYTES"]))
