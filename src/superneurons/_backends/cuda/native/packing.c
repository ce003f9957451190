#include "packing.h"

#include <string.h>

bool pack_lowest_first(Request *blocks, size_t count) {
    for (size_t placed = 0; placed < count; placed++) {
        Request new = blocks[placed];
        if (new.address) continue;
        size_t at = 0;
        for (; at < placed; at++) {
            if (blocks[at].born > new.died || blocks[at].died < new.born) continue;
            if (new.address && blocks[at].address - new.address >= new.size) break;
            int64_t end = blocks[at].address + blocks[at].size;
            if (end > new.address) new.address = end;
        }
        if (at == placed) return false;
        while (blocks[at - 1].address > new.address) at--;
        memmove(blocks + at + 1, blocks + at, (placed - at) * sizeof new);
        blocks[at] = new;
    }
    return true;
}
