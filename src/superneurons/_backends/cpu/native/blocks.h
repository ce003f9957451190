/* Page-granular blocks whose pages outlive them. Not thread-safe: pool.c holds the lock. */
#pragma once

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

/* Every byte counted here is resident, so live + cached is the blocks' exact share of the process. */
typedef struct {
    int64_t live_bytes;
    int64_t cached_bytes;
    int64_t stitched_bytes; /* moved from one block to another, in total */
    int64_t faulted_bytes;  /* taken from the kernel, in total */
    int64_t building_nanoseconds; /* spent on making blocks that weren't cached, in total */
} BlockCounts;

extern BlockCounts block_counts;

void blocks_init(void);

/* The size of the block that would serve this request, or 0 if malloc serves it better. */
size_t blocks_size_for(size_t bytes, size_t alignment);

/* False for most pointers from malloc. Needs no lock. */
bool blocks_may_own(const void *address);

/* A cached block of exactly this size, or NULL. Makes no system call. */
void *blocks_reuse(size_t size);

/* A new block, stitched from cached pages where possible. Releases other cached pages to keep the
 * growth in resident bytes within `allowed_growth`, which may be negative. NULL if the kernel refuses. */
void *blocks_build(size_t size, int64_t allowed_growth);

/* Moves a live block to the cache. False if the address is not a block. */
bool blocks_retire(void *address);

/* The size of the live block at this address, or 0. */
size_t blocks_live_size(const void *address);

/* A hollow block's pages are elsewhere: it isn't counted, or cached when freed. Ignores other addresses. */
void blocks_set_hollow(void *address, bool hollow);

/* Moves the pages of a live block of this size to `target`, and leaves it hollow. Returns the bytes moved. */
size_t blocks_give_pages(void *address, size_t size, char *target);

/* How many of the kernel's mappings the blocks may take. Paging may take as many again. */
size_t blocks_mapping_limit(void);

/* The cached bytes that can serve no body. */
size_t blocks_cached_tail_bytes(void);

/* Returns at least this many cached bytes to the kernel, oldest first, or all that there are. */
void blocks_release(int64_t bytes);
