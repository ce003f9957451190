/* Makes other threads' writes to a range wait, so that its pages can be exchanged without losing one.
 * One range at a time: pool.c holds the lock. */
#pragma once

#include <stdbool.h>
#include <stddef.h>

bool guard_begin(char *start, size_t size);

/* Leaves the range writable, whatever has been mapped there since. */
void guard_end(char *start, size_t size);
