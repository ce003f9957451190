/* Exchanges a storage's pages for a private mapping of their copy in a file, at the same address.
 * So every pointer stays valid, and a write lands in a page of its own and never in the file.
 * Not thread-safe: pool.c holds the lock. */
#pragma once

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

#define PAGE_BYTES 4096

typedef struct {
    void *owner; /* the address that the allocation will be freed by */
    char *start;
    size_t size;
    bool is_borrowed; /* not from PyTorch's allocator, so we won't see it freed */
    uint64_t token;   /* tells this mapping from others of the same owner */
} Paged;

typedef uint64_t (*Hash)(const void *data, size_t size, uint64_t seed);

/* A range's checksum is the sum of the hashes of its blocks, each seeded with its offset, as in disk.py. A block
 * is a whole number of pages, and at most 2 MiB. */
void paging_set_hash(Hash hash, size_t block_bytes);

/* Copies memory that may be freed meanwhile. Bytes that can't be read leave the copy different from the range, as
 * a write does, and the checksum shows that. Needs no lock. */
void paging_read_memory(char *into, char *from, size_t size);

/* False, with nothing changed, if the bytes no longer have this checksum or the kernel refuses. */
bool paging_map_file(Paged range, int file, int64_t file_offset, uint64_t checksum);

/* Moves the pages of `staging`, a live block that holds the file's bytes, into the range. Pages written
 * meanwhile are kept. Returns how many bytes those were, or -1 if the range is still paged. */
int64_t paging_restore(void *owner, uint64_t token, char *staging);

/* The bytes written through the mapping, which are resident; or -1 if there is no such mapping. */
int64_t paging_written_bytes(void *owner, uint64_t token);

/* Gives back the pages of `size` bytes at `at` in the range. With a `file` they are first written to it, and
 * `checksum` is kept true of the range's bytes in that file. Returns an error number. */
int paging_release(void *owner, uint64_t token, size_t at, size_t size, int file, int64_t file_offset,
                   uint64_t *checksum);

/* Borrowed memory may lie under several storages. One with the very same range doesn't count. */
bool paging_overlaps_another(Paged range);

/* For borrowed memory that its lender has unmapped, whose addresses may be anyone's by now. */
void paging_forget(void *owner, uint64_t token);

/* Needs no lock. */
bool paging_is_in_use(void);

/* To be called before an allocation is freed. */
void paging_on_free(void *owner);

/* Gives back the pages that were only read through a mapping. */
void paging_shed(void);
