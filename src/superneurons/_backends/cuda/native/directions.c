#include "directions.h"

#include <dlfcn.h>
#include <stddef.h>

#include "../../native/redirect.h"

enum { INFERRED = 4 }; /* cudaMemcpyDefault */

static int (*cuda_copy)(void *, const void *, size_t, int, void *);

static int copy_inferring(void *target, const void *source, size_t size, int direction, void *stream) {
    return cuda_copy(target, source, size, INFERRED, stream);
}

bool directions_infer(void) {
    const char *name = "cudaMemcpyAsync";
    /* PyTorch loads the runtime into the global scope. */
    cuda_copy = dlsym(RTLD_DEFAULT, name);
    /* Copies within a GPU go through the allocator, which is in the second library. */
    return cuda_copy && redirect_import("libtorch_cuda.so", name, copy_inferring) &&
           redirect_import("libc10_cuda.so", name, copy_inferring);
}
