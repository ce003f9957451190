// The real file only checks that nvcc supports the host compiler. See host_defines.h.
#pragma once
