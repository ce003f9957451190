#include "redirect.h"

#include <elf.h>
#include <link.h>
#include <stdint.h>
#include <string.h>
#include <sys/mman.h>
#include <unistd.h>

#if defined(__x86_64__)
#define IS_IMPORT(type) ((type) == R_X86_64_JUMP_SLOT || (type) == R_X86_64_GLOB_DAT)
#elif defined(__aarch64__)
#define IS_IMPORT(type) ((type) == R_AARCH64_JUMP_SLOT || (type) == R_AARCH64_GLOB_DAT)
#else
#error "The pool supports x86-64 and AArch64."
#endif

typedef struct {
    const char *library;
    const char *symbol;
    void *replacement;
    int redirected, failed;
} Request;

static const Elf64_Phdr *find_segment(const struct dl_phdr_info *library, Elf64_Word type) {
    for (int index = 0; index < library->dlpi_phnum; index++)
        if (library->dlpi_phdr[index].p_type == type) return &library->dlpi_phdr[index];
    return NULL;
}

static uintptr_t dynamic_value(const struct dl_phdr_info *library, Elf64_Sxword tag) {
    const Elf64_Phdr *segment = find_segment(library, PT_DYNAMIC);
    if (!segment) return 0;
    for (const Elf64_Dyn *entry = (void *)(library->dlpi_addr + segment->p_vaddr); entry->d_tag; entry++)
        if (entry->d_tag == tag) return entry->d_un.d_val;
    return 0;
}

static const void *dynamic_table(const struct dl_phdr_info *library, Elf64_Sxword tag) {
    uintptr_t value = dynamic_value(library, tag);
    /* glibc relocates these entries and musl doesn't. */
    return (void *)(value && value < library->dlpi_addr ? value + library->dlpi_addr : value);
}

static bool overwrite(const struct dl_phdr_info *library, void **slot, void *value) {
    uintptr_t page = sysconf(_SC_PAGESIZE), start = (uintptr_t)slot / page * page;
    const Elf64_Phdr *sealed = find_segment(library, PT_GNU_RELRO);
    uintptr_t first = sealed ? library->dlpi_addr + sealed->p_vaddr : 0;
    bool read_only = sealed && start >= first / page * page && start < (first + sealed->p_memsz) / page * page;
    if (read_only && mprotect((void *)start, page, PROT_READ | PROT_WRITE)) return false;
    __atomic_store_n(slot, value, __ATOMIC_RELEASE);
    if (read_only) mprotect((void *)start, page, PROT_READ);
    return true;
}

static void scan(const struct dl_phdr_info *library, Elf64_Sxword table, Elf64_Sxword size, Request *request) {
    const Elf64_Rela *relocations = dynamic_table(library, table);
    const Elf64_Sym *symbols = dynamic_table(library, DT_SYMTAB);
    const char *names = dynamic_table(library, DT_STRTAB);
    if (!relocations || !symbols || !names) return;
    size_t count = dynamic_value(library, size) / sizeof *relocations;
    for (const Elf64_Rela *entry = relocations; entry < relocations + count; entry++) {
        if (!IS_IMPORT(ELF64_R_TYPE(entry->r_info))) continue;
        if (strcmp(names + symbols[ELF64_R_SYM(entry->r_info)].st_name, request->symbol)) continue;
        if (overwrite(library, (void **)(library->dlpi_addr + entry->r_offset), request->replacement))
            request->redirected++;
        else
            request->failed++;
    }
}

static int visit(struct dl_phdr_info *library, size_t size, void *data) {
    (void)size;
    Request *request = data;
    const char *slash = strrchr(library->dlpi_name, '/');
    if (strcmp(slash ? slash + 1 : library->dlpi_name, request->library)) return 0;
    scan(library, DT_JMPREL, DT_PLTRELSZ, request);
    scan(library, DT_RELA, DT_RELASZ, request);
    return 1;
}

bool redirect_import(const char *library, const char *symbol, void *replacement) {
    Request request = {library, symbol, replacement, 0, 0};
    dl_iterate_phdr(visit, &request);
    return request.redirected && !request.failed;
}
