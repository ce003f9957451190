/* Restores a paged range while mremap fails: refuse_mremap
 *
 * It is linked with --wrap for mmap and mremap, and looks at the range after each of those calls, as another
 * thread might. */
#include <errno.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/uio.h>
#include <unistd.h>

#include "blocks.h"
#include "paging.h"

#define SIZE (8 << 20)
#define CHECK(condition) \
    if (!(condition)) fprintf(stderr, "line %d: %s\n", __LINE__, #condition), abort()

static char expected[SIZE], *watched;
static int allowed_moves, refused_flags, refusals;
static bool unmaps_target;

void *__real_mmap(void *address, size_t size, int protection, int flags, int file, off_t offset);
void *__real_mremap(void *source, size_t old_size, size_t size, int flags, void *target);

static void *after_a_look(void *result) {
    static char seen[SIZE];
    if (!watched) return result;
    /* A thread that can't read a page waits in the guard, so only readable bytes count. */
    ssize_t size = process_vm_readv(getpid(), &(struct iovec){seen, SIZE}, 1, &(struct iovec){watched, SIZE}, 1, 0);
    CHECK(size == SIZE || unmaps_target);
    CHECK(size < 0 || !memcmp(seen, expected, size));
    return result;
}

void *__wrap_mmap(void *address, size_t size, int protection, int flags, int file, off_t offset) {
    return after_a_look(__real_mmap(address, size, protection, flags, file, offset));
}

void *__wrap_mremap(void *source, size_t old_size, size_t size, int flags, void *target) {
    if (watched && flags & refused_flags && allowed_moves-- <= 0) {
        refusals++;
        if (unmaps_target) munmap(target, size);
        errno = ENOMEM;
        return MAP_FAILED;
    }
    return after_a_look(__real_mremap(source, old_size, size, flags, target));
}

static uint64_t sum_bytes(const void *data, size_t size, uint64_t seed) {
    uint64_t sum = 0;
    for (size_t at = 0; at < size; at++) sum += ((const unsigned char *)data)[at];
    return sum;
}

static int64_t restore(char *range, int file) {
    char *staging = blocks_build(SIZE, SIZE);
    CHECK(staging && pread(file, staging, SIZE, 0) == SIZE);
    watched = range;
    int64_t written = paging_restore(range, 1, staging);
    after_a_look(NULL);
    watched = NULL;
    blocks_retire(staging);
    return written;
}

static void page_out_and_in(int flags, int moves) {
    FILE *opened = tmpfile();
    char *range = blocks_build(SIZE, SIZE);
    CHECK(opened && range);
    int file = fileno(opened);
    for (size_t at = 0; at < SIZE; at++) range[at] = expected[at] = 1 + at % 251;
    uint64_t checksum = sum_bytes(range, SIZE, 0);
    CHECK(pwrite(file, range, SIZE, 0) == SIZE);
    CHECK(paging_map_file((Paged){range, range, SIZE, false, 1}, file, 0, checksum));
    range[0] = expected[0] = range[SIZE - 1] = expected[SIZE - 1] = 7;

    refused_flags = flags, allowed_moves = moves, refusals = 0;
    bool is_back = restore(range, file) >= 0;
    CHECK(refusals && is_back == (flags == MREMAP_DONTUNMAP || unmaps_target));
    range[1] = expected[1] = range[SIZE - 2] = expected[SIZE - 2] = 9;
    if (!is_back) {
        CHECK(!paging_release(range, 1, 0, SIZE, file, 0, &checksum));
        CHECK(!memcmp(range, expected, SIZE));
        refused_flags = 0;
        CHECK(restore(range, file) >= 0);
    }
    CHECK(!paging_is_in_use() && !ftruncate(file, 0) && !memcmp(range, expected, SIZE));
    blocks_retire(range);
    fclose(opened);
}

int main(void) {
    blocks_init();
    paging_set_hash(sum_bytes, 1 << 20);
    for (int moves = 0; moves < 2; moves++) {
        unmaps_target = false;
        page_out_and_in(MREMAP_DONTUNMAP, moves);
        page_out_and_in(MREMAP_FIXED, moves);
        unmaps_target = true;
        page_out_and_in(MREMAP_FIXED, moves);
    }
}
