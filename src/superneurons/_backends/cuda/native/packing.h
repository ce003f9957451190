/* Finds addresses for blocks whose lifetimes are known. */
#pragma once

#include "pool.h"

/* Gives each block that lacks an address the lowest one that is free for all of its life, in their order.
 * Those that have one come first, sorted by it. Returns false if one finds no gap below the highest block. */
bool pack_lowest_first(Request *blocks, size_t count);
