/* A block is a body of whole 2 MiB chunks followed by a tail of ordinary pages; either may be empty.
 *
 * Chunks are interchangeable, so a body of any size is stitched from cached ones with mremap, which
 * moves a page-table entry and neither copies nor clears. They are aligned, so they stay huge pages.
 * A tail is reused only at its exact size, which training repeats. */
#include "blocks.h"

#include <stdio.h>
#include <stdlib.h>
#include <sys/mman.h>
#include <time.h>
#include <unistd.h>

#define CHUNK ((size_t)2 << 20)
#define BUCKETS (1 << 14)
#ifndef MADV_POPULATE_WRITE
#define MADV_POPULATE_WRITE 23
#endif
#ifndef MREMAP_DONTUNMAP
#define MREMAP_DONTUNMAP 4
#endif

typedef struct Block Block;

/* Hash chains and age queues are both doubly linked, so that a block leaves either in constant time. */
typedef struct {
    Block *next;
    Block *previous;
} Link;

typedef struct {
    Block *first;
    Block *last;
} List;

enum { BY_KEY, BY_AGE };

struct Block {
    char *address;
    size_t size;
    size_t mappings; /* an upper bound on the kernel mappings that it takes */
    uint64_t retired_at;
    bool is_hollow;
    Link links[2];
};

BlockCounts block_counts;

static List live_by_address[BUCKETS];
static List cached_by_size[BUCKETS];
static List cached_bodies, cached_tails; /* newest first */
static uint64_t clock_ticks;
static size_t page, mappings, mapping_limit, cached_tail_bytes;

static void push(List *list, Block *block, int kind) {
    block->links[kind] = (Link){.next = list->first};
    *(list->first ? &list->first->links[kind].previous : &list->last) = block;
    list->first = block;
}

static void unlink_from(List *list, Block *block, int kind) {
    Link link = block->links[kind];
    *(link.previous ? &link.previous->links[kind].next : &list->first) = link.next;
    *(link.next ? &link.next->links[kind].previous : &list->last) = link.previous;
}

static List *bucket(List *table, uint64_t key) {
    return &table[((key >> 12) * 0x9E3779B97F4A7C15ull >> 40) % BUCKETS];
}

static List *age_queue(const Block *block) { return block->size >= CHUNK ? &cached_bodies : &cached_tails; }

static size_t body_of(size_t size) { return size - size % CHUNK; }

static void cache(Block *block) {
    block->retired_at = ++clock_ticks;
    push(bucket(cached_by_size, block->size), block, BY_KEY);
    push(age_queue(block), block, BY_AGE);
    block_counts.cached_bytes += block->size;
    if (block->size < CHUNK) cached_tail_bytes += block->size;
}

static void uncache(Block *block) {
    unlink_from(bucket(cached_by_size, block->size), block, BY_KEY);
    unlink_from(age_queue(block), block, BY_AGE);
    block_counts.cached_bytes -= block->size;
    if (block->size < CHUNK) cached_tail_bytes -= block->size;
}

static Block *find_cached(size_t size) {
    Block *block = bucket(cached_by_size, size)->first;
    while (block && block->size != size) block = block->links[BY_KEY].next;
    return block;
}

static void *make_live(Block *block) {
    push(bucket(live_by_address, (uintptr_t)block->address), block, BY_KEY);
    block_counts.live_bytes += block->size;
    return block->address;
}

static Block *describe(char *address, size_t size, size_t its_mappings) {
    Block *block = malloc(sizeof *block);
    if (!block) return NULL;
    *block = (Block){.address = address, .size = size, .mappings = its_mappings};
    mappings += its_mappings;
    return block;
}

static void forget(Block *block) {
    mappings -= block->mappings;
    free(block);
}

/* Forgets the last bytes of a cached block, which the caller has moved or unmapped. */
static void shorten(Block *block, size_t bytes) {
    if (bytes == block->size) {
        uncache(block);
        forget(block);
        return;
    }
    unlink_from(bucket(cached_by_size, block->size), block, BY_KEY);
    block->size -= bytes;
    block_counts.cached_bytes -= bytes;
    push(bucket(cached_by_size, block->size), block, BY_KEY);
    if (block->mappings > block->size / CHUNK) {
        mappings -= block->mappings - block->size / CHUNK;
        block->mappings = block->size / CHUNK;
    }
}

static void detach_tail(Block *block) {
    size_t size = block->size % CHUNK;
    if (!size) return;
    char *address = block->address + body_of(block->size);
    Block *tail = describe(address, size, 1);
    shorten(block, size);
    if (tail) cache(tail);
    else munmap(address, size);
}

/* Moves the last bytes of a cached block to `target`. */
static bool move_pages(Block *donor, size_t size, char *target) {
    char *source = donor->address + donor->size - size;
    if (mremap(source, size, size, MREMAP_MAYMOVE | MREMAP_FIXED, target) == MAP_FAILED) {
        /* A failed move may already have unmapped its target. */
        mmap(target, size, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS | MAP_FIXED, -1, 0);
        return false;
    }
    shorten(donor, size);
    block_counts.stitched_bytes += size;
    return true;
}

/* Returns the bytes filled. One chunk a call: before Linux 6.17, mremap can't span two mappings. */
static size_t stitch_body(Block *block) {
    size_t filled = 0;
    while (filled < body_of(block->size) && cached_bodies.last && mappings < mapping_limit) {
        Block *donor = cached_bodies.last;
        detach_tail(donor);
        if (!move_pages(donor, CHUNK, block->address + filled)) break;
        filled += CHUNK;
        block->mappings++;
        mappings++;
    }
    return filled;
}

static char *reserve(size_t size) {
    size_t slack = size >= CHUNK ? CHUNK : 0;
    char *start = mmap(NULL, size + slack, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    if (start == MAP_FAILED) return NULL;
    if (!slack) return start;
    size_t lead = -(uintptr_t)start % CHUNK;
    if (lead) munmap(start, lead);
    munmap(start + lead + size, slack - lead);
    madvise(start + lead, body_of(size), MADV_HUGEPAGE);
    return start + lead;
}

static void populate(char *address, size_t size) {
    block_counts.faulted_bytes += size;
    if (!size || madvise(address, size, MADV_POPULATE_WRITE) == 0) return;
    for (size_t offset = 0; offset < size; offset += page) ((volatile char *)address)[offset] = 0;
}

void blocks_init(void) {
    page = sysconf(_SC_PAGESIZE);
    size_t system_limit = 65530;
    FILE *file = fopen("/proc/sys/vm/max_map_count", "re");
    if (file) {
        if (fscanf(file, "%zu", &system_limit) != 1) system_limit = 65530;
        fclose(file);
    }
    /* At the system's limit every mmap in the process fails, so leave some to others. */
    mapping_limit = system_limit / 20 * 9;
}

size_t blocks_mapping_limit(void) { return mapping_limit; }

size_t blocks_cached_tail_bytes(void) { return cached_tail_bytes; }

size_t blocks_size_for(size_t bytes, size_t alignment) {
    if (alignment > page || bytes > (size_t)1 << 56) return 0;
    size_t size = (bytes + page - 1) / page * page;
    bool wasteful = size - bytes > bytes / 4;
    return wasteful || (size < CHUNK && mappings >= mapping_limit) ? 0 : size;
}

bool blocks_may_own(const void *address) { return address && (uintptr_t)address % 4096 == 0; }

void *blocks_reuse(size_t size) {
    Block *block = find_cached(size);
    if (!block) return NULL;
    uncache(block);
    return make_live(block);
}

static int64_t now_nanoseconds(void) {
    struct timespec now;
    clock_gettime(CLOCK_MONOTONIC, &now);
    return (int64_t)now.tv_sec * 1000000000 + now.tv_nsec;
}

void *blocks_build(size_t size, int64_t allowed_growth) {
    int64_t started = now_nanoseconds();
    char *address = reserve(size);
    if (!address) return NULL;
    size_t body = body_of(size), tail = size - body;
    Block *block = describe(address, size, body && tail ? 2 : 1);
    if (!block) {
        munmap(address, size);
        return NULL;
    }
    size_t filled = stitch_body(block);
    Block *donor = tail ? find_cached(tail) : NULL;
    size_t fresh_tail = donor && move_pages(donor, tail, address + body) ? 0 : tail;

    blocks_release((int64_t)(body - filled + fresh_tail) - allowed_growth);
    populate(address + filled, body - filled);
    populate(address + body, fresh_tail);
    block_counts.building_nanoseconds += now_nanoseconds() - started;
    return make_live(block);
}

static Block *find_live(const void *address) {
    Block *block = bucket(live_by_address, (uintptr_t)address)->first;
    while (block && block->address != address) block = block->links[BY_KEY].next;
    return block;
}

size_t blocks_live_size(const void *address) {
    Block *block = find_live(address);
    return block ? block->size : 0;
}

void blocks_set_hollow(void *address, bool hollow) {
    Block *block = find_live(address);
    if (!block || block->is_hollow == hollow) return;
    block->is_hollow = hollow;
    block_counts.live_bytes += hollow ? -(int64_t)block->size : (int64_t)block->size;
    mappings -= block->mappings;
    block->mappings = hollow ? 0 : (block->size + CHUNK - 1) / CHUNK;
    mappings += block->mappings;
}

size_t blocks_give_pages(void *address, size_t size, char *target) {
    if (blocks_live_size(address) != size) return 0;
    blocks_set_hollow(address, true);
    size_t moved = 0;
    while (moved < size) {
        char *source = (char *)address + moved;
        size_t piece = size - moved < CHUNK ? size - moved : CHUNK;
        /* The block's range stays mapped, or another thread could take it before the block is freed. */
        int flags = MREMAP_MAYMOVE | MREMAP_FIXED | MREMAP_DONTUNMAP;
        if (mremap(source, piece, piece, flags, target + moved) == MAP_FAILED) break;
        moved += piece;
    }
    return moved;
}

bool blocks_retire(void *address) {
    Block *block = find_live(address);
    if (!block) return false;
    unlink_from(bucket(live_by_address, (uintptr_t)address), block, BY_KEY);
    if (block->is_hollow) {
        munmap(address, block->size);
        forget(block);
        return true;
    }
    block_counts.live_bytes -= block->size;
    cache(block);
    return true;
}

void blocks_release(int64_t bytes) {
    while (bytes > 0 && block_counts.cached_bytes) {
        Block *body = cached_bodies.last, *tail = cached_tails.last;
        Block *block = !tail || (body && body->retired_at < tail->retired_at) ? body : tail;
        size_t kept = block->size > (size_t)bytes ? body_of(block->size - bytes) : 0;
        size_t released = block->size - kept;
        munmap(block->address + kept, released);
        shorten(block, released);
        bytes -= released;
    }
}
