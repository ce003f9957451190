#include "paging.h"

#include <errno.h>
#include <fcntl.h>
#include <stdatomic.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/uio.h>
#include <unistd.h>

#include "blocks.h"
#include "guard.h"

#define BUCKETS (1 << 13)
#define STAGING_BYTES (2 << 20)
#ifndef MADV_PAGEOUT
#define MADV_PAGEOUT 21
#endif
#define PRESENT (1ull << 63)
#define SWAPPED (1ull << 62)
#define FROM_FILE (1ull << 61)

typedef struct Node {
    Paged range;
    struct Node *next;
    size_t restored; /* so many of the first bytes have no file behind them, since a restore failed there */
} Node;

static Node *by_owner[BUCKETS];
static atomic_size_t count;
static Hash hash;
static size_t block_bytes;

static size_t least(size_t first, size_t second) { return first < second ? first : second; }

void paging_set_hash(Hash function, size_t size) { hash = function, block_bytes = size; }

static uint64_t checksum_of(Paged range) {
    uint64_t sum = 0;
    for (size_t at = 0; at < range.size; at += block_bytes)
        sum += hash(range.start + at, least(block_bytes, range.size - at), at);
    return sum;
}

void paging_read_memory(char *into, char *from, size_t size) {
    struct iovec source = {from, size}, target = {into, size};
    if (process_vm_readv(getpid(), &target, 1, &source, 1, 0) >= 0 || errno == EFAULT) return;
    /* Some containers forbid that call. */
    int memory = open("/proc/self/mem", O_RDONLY | O_CLOEXEC);
    if (pread(memory, into, size, (uintptr_t)from) < 0) memset(into, 0, size);
    if (memory >= 0) close(memory);
}

static Node **find(const void *owner) {
    Node **link = &by_owner[((uintptr_t)owner * 0x9E3779B97F4A7C15ull >> 40) % BUCKETS];
    while (*link && (*link)->range.owner != owner) link = &(*link)->next;
    return link;
}

static void forget(Node **link) {
    Node *node = *link;
    *link = node->next;
    free(node);
    count--;
}

bool paging_overlaps_another(Paged range) {
    for (size_t bucket = 0; bucket < BUCKETS; bucket++) {
        for (Node *node = by_owner[bucket]; node; node = node->next) {
            Paged other = node->range;
            bool is_same = other.is_borrowed && other.start == range.start && other.size == range.size &&
                           other.owner == range.owner;
            bool overlaps = other.start < range.start + range.size && range.start < other.start + other.size;
            if (overlaps && !is_same) return true;
        }
    }
    return false;
}

static void map_zeros(char *start, size_t size) {
    mmap(start, size, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS | MAP_FIXED, -1, 0);
}

bool paging_map_file(Paged range, int file, int64_t file_offset, uint64_t checksum) {
    /* Each range can split a mapping in three. */
    if (count >= blocks_mapping_limit() / 3 || (range.is_borrowed && paging_overlaps_another(range))) return false;
    Node *node = malloc(sizeof *node);
    bool mapped = false;
    if (node && guard_begin(range.start, range.size)) {
        int flags = MAP_PRIVATE | MAP_FIXED | MAP_NORESERVE;
        mapped = checksum_of(range) == checksum &&
                 mmap(range.start, range.size, PROT_READ | PROT_WRITE, flags, file, file_offset) != MAP_FAILED;
        if (mapped) guard_end();
        else guard_undo(range.start, range.size);
    }
    if (!mapped) {
        free(node);
        return false;
    }
    Node **link = find(range.owner);
    if (*link) forget(link);
    *node = (Node){range, *link, 0};
    *link = node;
    count++;
    blocks_set_hollow(range.owner, true);
    return true;
}

/* Also copies those pages to `staging`, if there is one. Where the kernel won't say, all count as written. */
static int64_t find_written_pages(Paged range, char *staging) {
    int pagemap = open("/proc/self/pagemap", O_RDONLY | O_CLOEXEC);
    uint64_t entries[512];
    int64_t written = 0;
    for (size_t at = 0; at < range.size; at += PAGE_BYTES) {
        size_t slot = at / PAGE_BYTES % 512;
        off_t position = (uintptr_t)(range.start + at) / PAGE_BYTES * sizeof *entries;
        size_t pages_left = (range.size - at) / PAGE_BYTES;
        ssize_t wanted = least(pages_left, 512) * sizeof *entries;
        if (!slot && pread(pagemap, entries, wanted, position) != wanted) {
            for (size_t each = 0; each < 512; each++) entries[each] = PRESENT;
        }
        if (!(entries[slot] & (PRESENT | SWAPPED)) || entries[slot] & FROM_FILE) continue;
        if (staging) memcpy(staging + at, range.start + at, PAGE_BYTES);
        written += PAGE_BYTES;
    }
    if (pagemap >= 0) close(pagemap);
    return written;
}

int64_t paging_written_bytes(void *owner, uint64_t token) {
    Node *node = *find(owner);
    return node && node->range.token == token ? find_written_pages(node->range, NULL) : -1;
}

/* Other threads go on reading a guarded range, so new pages are filled before they take its place. */
static bool replace_with_copy(char *start, size_t size, const char *source) {
    char *copy = mmap(NULL, size, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS | MAP_POPULATE, -1, 0);
    if (copy == MAP_FAILED) return false;
    memcpy(copy, source, size);
    if (mremap(copy, size, size, MREMAP_MAYMOVE | MREMAP_FIXED, start) != MAP_FAILED) return true;
    munmap(copy, size);
    return false;
}

/* For a range that has no mapping left. The kernel fills it while it is closed to every other thread. */
static void refill(char *start, size_t size, const char *source) {
    mmap(start, size, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS | MAP_FIXED, -1, 0);
    int memory = open("/proc/self/mem", O_WRONLY | O_CLOEXEC);
    size_t done = 0;
    for (ssize_t written; done < size; done += written) {
        if ((written = pwrite(memory, source + done, size - done, (uintptr_t)start + done)) <= 0) break;
    }
    if (memory >= 0) close(memory);
    mprotect(start, size, PROT_READ | PROT_WRITE);
    /* Some kernels forbid such writes, and then nothing else can save the bytes. */
    memcpy(start + done, source + done, size - done);
}

int64_t paging_restore(void *owner, uint64_t token, char *staging) {
    Node **link = find(owner);
    if (!*link || (*link)->range.token != token) return -1;
    Paged range = (*link)->range;
    if (!guard_begin(range.start, range.size)) return -1;
    int64_t written = find_written_pages(range, staging);
    size_t moved = blocks_give_pages(staging, range.size, range.start);
    char *rest = range.start + moved;
    size_t left = range.size - moved;
    if (left && !replace_with_copy(rest, left, staging + moved)) {
        /* The file's mapping still has the right bytes, so the range stays paged. */
        if (mprotect(rest, left, PROT_READ | PROT_WRITE) == 0) {
            if (moved > (*link)->restored) (*link)->restored = moved;
            guard_end();
            return -1;
        }
        /* A kernel that is out of memory can unmap the target and then fail. Only `staging` has the bytes. */
        refill(rest, left, staging + moved);
    }
    guard_end();
    blocks_set_hollow(owner, false);
    forget(link);
    return written;
}

static int write_back(Node *node, size_t at, size_t size, int file, int64_t file_offset, uint64_t *checksum) {
    /* A write that bypasses the page cache mustn't come straight from a mapping of the same file. */
    static _Alignas(PAGE_BYTES) char staging[STAGING_BYTES];
    char *start = node->range.start;
    for (size_t end = at + size; at < end;) {
        size_t block = at - at % block_bytes;
        ssize_t block_size = least(block_bytes, node->range.size - block), length = least(end, block + block_size) - at;
        errno = EIO;
        if (pread(file, staging, block_size, file_offset + block) != block_size) return errno;
        uint64_t old = hash(staging, block_size, block);
        char *changed = memcpy(staging + (at - block), start + at, length);
        if (pwrite(file, changed, length, file_offset + at) != length) return errno;
        *checksum += hash(staging, block_size, block) - old;
        if (at >= node->restored) madvise(start + at, length, MADV_DONTNEED);
        at += length;
    }
    return 0;
}

int paging_release(void *owner, uint64_t token, size_t at, size_t size, int file, int64_t file_offset,
                   uint64_t *checksum) {
    Node *node = *find(owner);
    if (!node || node->range.token != token || at + size > node->range.size) return 0;
    if (file >= 0) return write_back(node, at, size, file, file_offset, checksum);
    madvise(node->range.start + at, size, MADV_PAGEOUT);
    return 0;
}

void paging_forget(void *owner, uint64_t token) {
    Node **link = find(owner);
    if (*link && (*link)->range.token == token) forget(link);
}

bool paging_is_in_use(void) { return count > 0; }

void paging_on_free(void *owner) {
    Node **link = find(owner);
    if (!*link) return;
    /* malloc will hand these pages out again, and must not find a file behind them. */
    if (!(*link)->range.is_borrowed) map_zeros((*link)->range.start, (*link)->range.size);
    forget(link);
}

void paging_shed(void) {
    for (size_t bucket = 0; count && bucket < BUCKETS; bucket++) {
        for (Node *node = by_owner[bucket]; node; node = node->next)
            madvise(node->range.start, node->range.size, MADV_PAGEOUT);
    }
}
