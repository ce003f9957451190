/* Has CUDA infer the direction of PyTorch's copies from their addresses.
 *
 * PyTorch states the direction by the tensors' devices. That is wrong for a storage which is paged to pinned
 * memory, and CUDA leaves such a copy undefined. */
#pragma once

#include <stdbool.h>

/* Takes effect for good. It needs unified addressing, as paging does. False if PyTorch has no such import. */
bool directions_infer(void);
