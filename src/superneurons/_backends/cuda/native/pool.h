/* One GPU's blocks. It knows nothing of PyTorch or Python, and its callers hold one lock around every call.
 *
 * Large blocks live in the arena. Small ones have a heap of their own, since each would be an obstacle there,
 * and overflow into the arena only when that heap can't grow. As in PyTorch's allocator, a block belongs to
 * the stream that asked for it, and other streams that use it have to be recorded. */
#pragma once

#include "heap.h"

#define TINY_BYTES ((size_t)32 << 10)
#define SMALL_BYTES ((size_t)1 << 20)
#define MAX_REQUESTS 16384
#define NEVER ((int64_t)1 << 62)

typedef struct Block Block;

/* A block of the arena in the step's log. Times count requests and frees from the step's start. */
typedef struct {
    int64_t size, address, born, died;
} Request;

/* Requests of one size take these addresses in turn. `taken` is kept in the first of each size. */
typedef struct {
    int64_t size, address, taken;
} Advice;

typedef struct {
    int64_t begin, end, is_free;
} Extent;

enum { SMALL, ARENA };

typedef struct Pool Pool;
struct Pool {
    Heap heaps[2];
    Block **buckets; /* The live blocks of both heaps, hashed by address. */
    Block *retired, *last_retired; /* Freed, in this order, but other streams may still be using them. */
    size_t live_bytes;
    size_t spare_bytes; /* Left for tiny blocks, which can't be moved. With any, those stay out of the arena. */
    size_t (*allowance)(const Pool *); /* How much more may be mapped. */
    Request *log;
    int64_t log_count, clock, step_began_at;
    Advice *advice;
    size_t advice_count;
    int64_t advised; /* Requests that took their advice. */
};

typedef enum {
    ORDINARY,
    LASTING,    /* It will never be freed or moved, so it stays out of the arena. */
    LAST_RESORT /* It may take the spare bytes, or lie in the arena although it is tiny. */
} Need;

bool pool_open(Pool *pool, int device, size_t card_bytes, size_t (*allowance)(const Pool *));
bool pool_contains(const Pool *pool, uintptr_t address);
size_t pool_rounded(size_t size);
size_t pool_mapped_bytes(const Pool *pool);

/* Returns a new block, or 0 if no hole fits and the allowance doesn't cover one. */
uintptr_t pool_take(Pool *pool, size_t size, Stream stream, Need need);

/* Returns whether `pool_take` would succeed. */
bool pool_has_place(Pool *pool, size_t size, Stream stream);

/* Frees a block, and returns the size that was asked for, or 0 if there is none. It never calls the driver. */
size_t pool_give(Pool *pool, uintptr_t address);

/* Records events on the other streams of the block that was just freed, since their owners may now destroy
 * them. Without this, the next request records them. */
void pool_mark_last_free(Pool *pool);

/* Notes that a stream uses a block. It may be a stream of another device. */
void pool_record_stream(Pool *pool, uintptr_t address, int device, Stream stream);

/* Copies a block of the arena to a hole outside `barred`, in order with all of its streams, and frees the
 * old place. Returns the new address, or 0 if there is no such hole. */
uintptr_t pool_move(Pool *pool, uintptr_t address, Range barred, Stream stream);

/* Returns what `pool_shrink` could free. */
size_t pool_idle_bytes(const Pool *pool);

/* Gives this much back to the driver, or all that is idle. Returns whether it waited for the device. */
bool pool_shrink(Pool *pool, size_t bytes);

/* Waits for the device, and does `heap_close_gaps` to the arena. */
bool pool_close_gaps(Pool *pool, Stream stream);

/* Returns how many live blocks and holes the arena has. It writes them to `extents`, unless that is NULL. */
size_t pool_list(const Pool *pool, Extent *extents);

/* Starts a new log, which begins with the blocks that are alive, and drops the advice. */
void pool_begin_step(Pool *pool);

/* Copies the advice, which is sorted by size. */
void pool_advise(Pool *pool, const Advice *advice, size_t count);
