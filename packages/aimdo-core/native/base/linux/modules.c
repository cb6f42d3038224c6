/* Loaded ELF modules, and the pointers in them. */
#define _GNU_SOURCE
#include <dlfcn.h>
#include <link.h>
#include <stdio.h>
#include <string.h>
#include <sys/mman.h>

#include "base/os.h"

void *os_loaded_library(const char *name) { return dlopen(name, RTLD_LAZY | RTLD_NOLOAD); }

void *os_system_library(const char *name) { return dlopen(name, RTLD_LAZY); }

os_function os_symbol(void *library, const char *name) { return (os_function)dlsym(library, name); }

void *os_library_behind(const char *importer, const char *symbol) {
    /* A search from a handle covers that module's dependencies. */
    void *library = os_loaded_library(importer);
    void *address = library ? dlsym(library, symbol) : NULL;
    Dl_info found;
    return address && dladdr(address, &found) ? os_loaded_library(found.dli_fname) : NULL;
}

void os_library_path(void *library, char *path, size_t size) {
    struct link_map *module = NULL;
    bool known = dlinfo(library, RTLD_DI_LINKMAP, (void *)&module) == 0;
    (void)snprintf(path, size, "%s", known ? module->l_name : "");
}

typedef struct span {
    uintptr_t begin, end;
} span;

typedef struct rebinding {
    const char *const *prefixes;
    void (*search)(const struct dl_phdr_info *module, struct rebinding *job);
    const char *name;
    uintptr_t from, to;
    span read_only; /* of the module being searched */
    int count;
} rebinding;

static span span_of(const struct dl_phdr_info *module, const Elf64_Phdr *segment) {
    uintptr_t begin = module->dlpi_addr + segment->p_vaddr;
    return (span){begin, begin + segment->p_memsz};
}

static span find_segment(const struct dl_phdr_info *module, uint32_t type) {
    for (int i = 0; i < module->dlpi_phnum; i++) {
        if (module->dlpi_phdr[i].p_type == type) return span_of(module, &module->dlpi_phdr[i]);
    }
    return (span){0};
}

static uintptr_t page_of(uintptr_t address) { return address - (address % os_page_bytes()); }

static void replace(uintptr_t at, rebinding *job) {
    if (__atomic_load_n((uintptr_t *)at, __ATOMIC_RELAXED) == job->to) return;
    bool read_only = at >= job->read_only.begin && at < job->read_only.end;
    if (read_only && mprotect((void *)page_of(at), os_page_bytes(), PROT_READ | PROT_WRITE)) return;
    __atomic_store_n((uintptr_t *)at, job->to, __ATOMIC_RELEASE);
    if (read_only) mprotect((void *)page_of(at), os_page_bytes(), PROT_READ);
    job->count++;
}

static void search_data(const struct dl_phdr_info *module, rebinding *job) {
    for (int i = 0; i < module->dlpi_phnum; i++) {
        const Elf64_Phdr *segment = &module->dlpi_phdr[i];
        if (segment->p_type != PT_LOAD || !(segment->p_flags & PF_W)) continue;
        span data = span_of(module, segment);
        uintptr_t begin = (data.begin + sizeof begin - 1) & ~(sizeof begin - 1);
        for (uintptr_t at = begin; at + sizeof at <= data.end; at += sizeof at) {
            if (at >= job->read_only.begin && at < job->read_only.end) continue;
            if (__atomic_load_n((uintptr_t *)at, __ATOMIC_RELAXED) == job->from) replace(at, job);
        }
    }
}

static uintptr_t dynamic_value(const struct dl_phdr_info *module, Elf64_Sxword tag) {
    const Elf64_Dyn *entry = (const Elf64_Dyn *)find_segment(module, PT_DYNAMIC).begin;
    for (; entry && entry->d_tag != DT_NULL; entry++) {
        if (entry->d_tag == tag) return entry->d_un.d_val;
    }
    return 0;
}

/* glibc relocates these entries in place, unless the segment is read-only. */
static const void *dynamic_table(const struct dl_phdr_info *module, Elf64_Sxword tag) {
    uintptr_t value = dynamic_value(module, tag);
    return (const void *)(value && value < module->dlpi_addr ? value + module->dlpi_addr : value);
}

static void search_relocations(const struct dl_phdr_info *module, rebinding *job,
                               Elf64_Sxword table_tag, Elf64_Sxword size_tag) {
    const Elf64_Sym *symbols = dynamic_table(module, DT_SYMTAB);
    const char *names = dynamic_table(module, DT_STRTAB);
    const Elf64_Rela *entries = dynamic_table(module, table_tag);
    size_t count = dynamic_value(module, size_tag) / sizeof *entries;
    for (size_t i = 0; symbols && names && entries && i < count; i++) {
        const Elf64_Sym *symbol = &symbols[ELF64_R_SYM(entries[i].r_info)];
        if (symbol->st_shndx == SHN_UNDEF && entries[i].r_addend == 0 &&
            strcmp(names + symbol->st_name, job->name) == 0)
            replace(module->dlpi_addr + entries[i].r_offset, job);
    }
}

/* By name, because a lazily bound entry holds only a stub until its first call. */
static void search_imports(const struct dl_phdr_info *module, rebinding *job) {
    search_relocations(module, job, DT_JMPREL, DT_PLTRELSZ);
    search_relocations(module, job, DT_RELA, DT_RELASZ);
}

static int visit_module(struct dl_phdr_info *module, size_t size, void *argument) {
    (void)size;
    rebinding *job = argument;
    const char *slash = strrchr(module->dlpi_name, '/');
    const char *name = slash ? slash + 1 : module->dlpi_name;
    const char *const *prefix = job->prefixes;
    while (*prefix && strncmp(name, *prefix, strlen(*prefix)) != 0 &&
           strcmp(module->dlpi_name, *prefix) != 0)
        prefix++;
    if (!*prefix) return 0;

    /* RELRO is listed as writable, but the loader has since protected its whole pages. */
    span relro = find_segment(module, PT_GNU_RELRO);
    job->read_only = (span){page_of(relro.begin), page_of(relro.end)};
    job->search(module, job);
    return 0;
}

int os_rebind_data(const char *const *prefixes, os_function from, os_function to) {
    rebinding job = {prefixes, search_data, .from = (uintptr_t)from, .to = (uintptr_t)to};
    dl_iterate_phdr(visit_module, &job);
    return job.count;
}

int os_rebind_import(const char *const *prefixes, const char *name, os_function to) {
    rebinding job = {prefixes, search_imports, .name = name, .to = (uintptr_t)to};
    dl_iterate_phdr(visit_module, &job);
    return job.count;
}
