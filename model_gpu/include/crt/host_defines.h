// The CUDA runtime's headers include this file, but it ships with the compiler, which torch doesn't install.
// These are the macros that those headers need when they are read by a host compiler.
#pragma once

#define __host__
#define __device__
#define __device_builtin__
#define __cudart_builtin__
#define __align__(size_bytes) __attribute__((aligned(size_bytes)))
#define __builtin_align__(size_bytes) __align__(size_bytes)
#define CUDARTAPI
#define CUDARTAPI_CDECL
