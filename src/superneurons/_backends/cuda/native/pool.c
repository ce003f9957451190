#include "pool.h"

#include <stdlib.h>
#include <string.h>

#define ALIGNMENT 512
#define SPANS_PER_CARD 4
#define MAX_BUSY_STREAMS 16
#define BUCKET_BITS 14

typedef struct {
    int device;
    Stream stream;
    Event event;
} Use;

struct Block {
    uintptr_t address;
    size_t size, requested;
    Stream stream;
    Use *uses; /* By other streams. */
    size_t use_count;
    bool has_events;
    int64_t born;
    int64_t entry; /* Its place in the log, or -1. */
    Block *next_retired, *next_in_bucket;
};

static int heap_of(const Pool *pool, uintptr_t address) {
    return address >= pool->heaps[ARENA].span.begin ? ARENA : SMALL;
}

/* Returns the link that points at a block, or else the one at the end of its bucket. */
static Block **link_to(const Pool *pool, uintptr_t address) {
    Block **link = pool->buckets + (address * 0x9E3779B97F4A7C15 >> (64 - BUCKET_BITS));
    while (*link && (*link)->address != address) link = &(*link)->next_in_bucket;
    return link;
}

static Block *find(const Pool *pool, uintptr_t address) { return *link_to(pool, address); }

static void add(Pool *pool, Block *block) {
    block->next_in_bucket = NULL;
    *link_to(pool, block->address) = block;
}

static void unlist(Pool *pool, const Block *block) { *link_to(pool, block->address) = block->next_in_bucket; }

#define FOR_EACH_IN_ARENA(block, pool) \
    for (size_t bucket = 0; bucket < 1 << BUCKET_BITS; bucket++) \
        for (Block *block = pool->buckets[bucket]; block; block = block->next_in_bucket) \
            if (heap_of(pool, block->address) == ARENA)

bool pool_open(Pool *pool, int device, size_t card_bytes, size_t (*allowance)(const Pool *)) {
    size_t span = (card_bytes / GPU_PAGE + 1) * GPU_PAGE * SPANS_PER_CARD;
    uintptr_t base = gpu_reserve(device, 2 * span);
    if (!base) return false;
    *pool = (Pool){.allowance = allowance, .log = resized(NULL, MAX_REQUESTS * sizeof(Request))};
    pool->buckets = memset(resized(NULL, sizeof(Block *) << BUCKET_BITS), 0, sizeof(Block *) << BUCKET_BITS);
    for (int kind = SMALL; kind <= ARENA; kind++) {
        Range addresses = {base + kind * span, base + (kind + 1) * span};
        pool->heaps[kind] = (Heap){.device = device, .span = addresses, .most_mapping_bytes = GPU_PAGE};
    }
    return true;
}

bool pool_contains(const Pool *pool, uintptr_t address) {
    return pool->heaps[SMALL].span.begin <= address && address < pool->heaps[ARENA].span.end;
}

size_t pool_rounded(size_t size) { return (size + ALIGNMENT - 1) / ALIGNMENT * ALIGNMENT; }

size_t pool_mapped_bytes(const Pool *pool) {
    return pool->heaps[SMALL].mapped_bytes + pool->heaps[ARENA].mapped_bytes;
}

/* The log and the advice */

static void log_birth(Pool *pool, Block *block) {
    block->entry = pool->log_count < MAX_REQUESTS ? pool->log_count++ : -1;
    if (block->entry < 0) return;
    pool->log[block->entry] = (Request){block->size, block->address, block->born - pool->step_began_at, NEVER};
}

void pool_begin_step(Pool *pool) {
    pool->log_count = pool->advice_count = 0;
    pool->step_began_at = pool->clock;
    FOR_EACH_IN_ARENA(block, pool) log_birth(pool, block);
}

void pool_advise(Pool *pool, const Advice *advice, size_t count) {
    pool->advice = memcpy(resized(pool->advice, count * sizeof *advice + 1), advice, count * sizeof *advice);
    pool->advice_count = count;
}

/* Returns the first advice for a size. Matching by size lets requests of other sizes come and go. */
static Advice *advice_for(const Pool *pool, size_t size) {
    size_t low = 0, high = pool->advice_count;
    while (low < high) {
        size_t middle = (low + high) / 2;
        if ((size_t)pool->advice[middle].size < size) low = middle + 1;
        else high = middle;
    }
    return low < pool->advice_count && (size_t)pool->advice[low].size == size ? pool->advice + low : NULL;
}

static uintptr_t advised_address(const Pool *pool, size_t size) {
    Advice *first = advice_for(pool, size);
    if (!first || (size_t)(first - pool->advice + first->taken) >= pool->advice_count) return 0;
    Advice next = first[first->taken];
    return next.size == first->size && heap_is_free(&pool->heaps[ARENA], next.address, size) ? next.address : 0;
}

/* Freeing */

static void release(Pool *pool, Block *block) {
    heap_give(&pool->heaps[heap_of(pool, block->address)], block->address, block->size, block->stream);
    free(block->uses);
    free(block);
}

size_t pool_give(Pool *pool, uintptr_t address) {
    Block *block = find(pool, address);
    if (!block) return 0;
    size_t requested = block->requested;
    unlist(pool, block);
    pool->live_bytes -= block->size;
    if (block->entry >= 0) pool->log[block->entry].died = pool->clock++ - pool->step_began_at;
    if (!block->use_count) {
        release(pool, block);
    } else {
        *(pool->retired ? &pool->last_retired->next_retired : &pool->retired) = block;
        pool->last_retired = block;
    }
    return requested;
}

static bool is_among(const Use *uses, size_t count, Use use) {
    for (size_t at = 0; at < count; at++)
        if (uses[at].stream == use.stream && uses[at].device == use.device) return true;
    return false;
}

static void record_events(Block *block) {
    for (Use *use = block->uses; use < block->uses + block->use_count && !block->has_events; use++)
        use->event = gpu_record(use->device, use->stream);
    block->has_events = true;
}

void pool_mark_last_free(Pool *pool) {
    if (pool->retired) record_events(pool->last_retired);
}

/* Releases the retired blocks whose other streams are done with them. If memory is short it releases all,
 * and each block's own stream waits for the others instead. */
static void collect(Pool *pool, bool is_short) {
    /* A stream passes its events in order, so the driver isn't asked about those behind one that is pending. */
    Use busy[MAX_BUSY_STREAMS];
    size_t busy_count = 0;
    for (Block **link = &pool->retired, *block; (block = *link);) {
        record_events(block);
        for (; block->use_count; block->use_count--) {
            Use use = block->uses[block->use_count - 1];
            if (is_among(busy, busy_count, use)) break;
            if (is_short) {
                gpu_wait(pool->heaps[ARENA].device, block->stream, use.event);
            } else if (!gpu_has_passed(use.device, use.event)) {
                if (busy_count < MAX_BUSY_STREAMS) busy[busy_count++] = use;
                break;
            }
            gpu_forget(use.device, use.event);
        }
        if (block->use_count) {
            pool->last_retired = block;
            link = &block->next_retired;
        } else {
            *link = block->next_retired;
            release(pool, block);
        }
    }
}

void pool_record_stream(Pool *pool, uintptr_t address, int device, Stream stream) {
    Block *block = find(pool, address);
    Use use = {device, stream};
    if (!block || is_among(block->uses, block->use_count, use)) return;
    if (stream == block->stream && device == pool->heaps[ARENA].device) return;
    block->uses = resized(block->uses, (block->use_count + 1) * sizeof use);
    block->uses[block->use_count++] = use;
}

/* Placing */

static size_t allowance_for(const Pool *pool, size_t size, Need need) {
    size_t allowance = pool->allowance(pool);
    size_t spare = need == LAST_RESORT || size < TINY_BYTES ? 0 : pool->spare_bytes;
    return allowance > spare ? allowance - spare : 0;
}

/* Until the allowance is used up, streams don't share holes, so that none has to wait for another. */
static uintptr_t place_in(Pool *pool, int kind, size_t size, Stream stream, Need need) {
    Heap *heap = &pool->heaps[kind];
    uintptr_t address = heap_find_own(heap, size, stream);
    if (address) return address;
    size_t allowance = allowance_for(pool, size, need);
    if (allowance >= GPU_PAGE) {
        /* Whoever clears a range of the arena should find all the memory there that it can have. */
        size_t growth = heap_growth_for(heap, size, stream);
        if (growth <= allowance || kind == ARENA) heap_grow(heap, growth < allowance ? growth : allowance, stream);
        if ((address = heap_find_own(heap, size, stream))) return address;
    }
    collect(pool, true);
    return heap_find_any(heap, size, (Range){0});
}

/* Returns whether the small heap may take a block. One that could be moved leaves the spare to tiny ones. */
static bool suits_small_heap(const Pool *pool, size_t size, Need need) {
    if (size > SMALL_BYTES || size < TINY_BYTES || need != ORDINARY) return size <= SMALL_BYTES || need == LASTING;
    size_t free_bytes = pool->heaps[SMALL].free_bytes, wanted = size + pool->spare_bytes;
    return free_bytes >= wanted || free_bytes + pool->allowance(pool) >= wanted;
}

static uintptr_t place(Pool *pool, size_t size, Stream stream, Need need) {
    collect(pool, false);
    uintptr_t address = suits_small_heap(pool, size, need) ? place_in(pool, SMALL, size, stream, need) : 0;
    if (size < TINY_BYTES && pool->spare_bytes && need != LAST_RESORT) return address;
    if (!address) address = advised_address(pool, size);
    return address ? address : place_in(pool, ARENA, size, stream, need);
}

bool pool_has_place(Pool *pool, size_t size, Stream stream) {
    return place(pool, pool_rounded(size), stream, ORDINARY);
}

uintptr_t pool_take(Pool *pool, size_t requested, Stream stream, Need need) {
    size_t size = pool_rounded(requested);
    uintptr_t address = place(pool, size, stream, need);
    if (!address) return 0;
    Block *block = resized(NULL, sizeof *block);
    *block = (Block){address, size, requested, stream, .entry = -1};
    if (heap_of(pool, address) == ARENA) {
        pool->advised += address == advised_address(pool, size);
        Advice *advice = advice_for(pool, size);
        if (advice) advice->taken++;
        block->born = pool->clock++;
        log_birth(pool, block);
    }
    heap_take(&pool->heaps[heap_of(pool, address)], address, size, stream);
    add(pool, block);
    pool->live_bytes += size;
    return address;
}

uintptr_t pool_move(Pool *pool, uintptr_t address, Range barred, Stream stream) {
    Heap *arena = &pool->heaps[ARENA];
    Block *block = heap_of(pool, address) == ARENA ? find(pool, address) : NULL;
    uintptr_t target = block ? heap_find_any(arena, block->size, barred) : 0;
    if (!target) return 0;
    heap_take(arena, target, block->size, stream);
    int device = arena->device;
    const Use *uses = block->uses;
    gpu_order(device, stream, device, block->stream);
    for (size_t at = 0; at < block->use_count; at++) gpu_order(device, stream, uses[at].device, uses[at].stream);
    gpu_copy(device, stream, target, address, block->size);
    gpu_order(device, block->stream, device, stream);
    for (size_t at = 0; at < block->use_count; at++) gpu_order(uses[at].device, uses[at].stream, device, stream);
    heap_give(arena, address, block->size, stream);
    unlist(pool, block);
    block->address = target;
    add(pool, block);
    if (block->entry >= 0) pool->log[block->entry].address = target;
    return target;
}

/* Shrinking and listing */

size_t pool_idle_bytes(const Pool *pool) {
    return heap_idle_bytes(&pool->heaps[SMALL]) + heap_idle_bytes(&pool->heaps[ARENA]);
}

bool pool_shrink(Pool *pool, size_t bytes) {
    collect(pool, true);
    if (!pool_idle_bytes(pool)) return false;
    gpu_synchronize(pool->heaps[ARENA].device);
    size_t before = pool_mapped_bytes(pool);
    heap_shrink(&pool->heaps[ARENA], bytes);
    size_t freed = before - pool_mapped_bytes(pool);
    if (freed < bytes) heap_shrink(&pool->heaps[SMALL], bytes - freed);
    return true;
}

bool pool_close_gaps(Pool *pool, Stream stream) {
    collect(pool, true);
    gpu_synchronize(pool->heaps[ARENA].device);
    return heap_close_gaps(&pool->heaps[ARENA], stream);
}

typedef struct {
    Extent *extents;
    size_t count;
} Listing;

static void list(Listing *listing, Extent extent) {
    if (listing->extents) listing->extents[listing->count] = extent;
    listing->count++;
}

size_t pool_list(const Pool *pool, Extent *extents) {
    Listing listing = {extents};
    FOR_EACH_IN_ARENA(block, pool) list(&listing, (Extent){block->address, block->address + block->size});
    const Ranges *holes = &pool->heaps[ARENA].holes;
    for (size_t at = 0; at < holes->count; at++)
        list(&listing, (Extent){holes->items[at].begin, holes->items[at].end, true});
    return listing.count;
}
