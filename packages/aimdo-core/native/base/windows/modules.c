/* Loaded DLLs, and the pointers in them. */
#include <windows.h>

#include <psapi.h>
#include <stdlib.h>
#include <string.h>

#include "base/os.h"

#define LONG_PATH 1024
/* For those that load between counting the modules and listing them. */
#define SPARE_MODULES 64

void *os_loaded_library(const char *name) {
    HMODULE module = NULL;
    return GetModuleHandleExA(0, name, &module) ? module : NULL;
}

void *os_system_library(const char *name) {
    /* Never by the search path, which includes the working folder. */
    void *library = os_loaded_library(name);
    char path[LONG_PATH];
    if (!library && ExpandEnvironmentStringsA(name, path, sizeof path) - 1 < sizeof path)
        library = LoadLibraryExA(path, NULL, LOAD_LIBRARY_SEARCH_SYSTEM32);
    return library;
}

os_function os_symbol(void *library, const char *name) {
    return (os_function)GetProcAddress(library, name);
}

void os_library_path(void *library, char *path, size_t size) {
    WCHAR wide[LONG_PATH] = {0};
    GetModuleFileNameW(library, wide, LONG_PATH - 1);
    if (!WideCharToMultiByte(CP_UTF8, 0, wide, -1, path, (int)size, NULL, NULL)) path[0] = 0;
}

/* Keeps it loaded, until FreeLibrary. */
static HMODULE module_at(const void *address) {
    HMODULE module = NULL;
    return GetModuleHandleExW(GET_MODULE_HANDLE_EX_FLAG_FROM_ADDRESS, address, &module) ? module
                                                                                        : NULL;
}

static IMAGE_NT_HEADERS *headers_of(char *image) {
    return (IMAGE_NT_HEADERS *)(image + ((IMAGE_DOS_HEADER *)image)->e_lfanew);
}

static uintptr_t *import_entry(char *image, const char *name) {
    DWORD directory = headers_of(image)
                          ->OptionalHeader.DataDirectory[IMAGE_DIRECTORY_ENTRY_IMPORT]
                          .VirtualAddress;
    const IMAGE_IMPORT_DESCRIPTOR *from = (IMAGE_IMPORT_DESCRIPTOR *)(image + directory);
    for (; directory && from->Name; from++) {
        const uintptr_t *lookups = (uintptr_t *)(image + from->OriginalFirstThunk);
        for (size_t i = 0; from->OriginalFirstThunk && lookups[i]; i++) {
            if (IMAGE_SNAP_BY_ORDINAL(lookups[i])) continue;
            if (strcmp((const char *)((IMAGE_IMPORT_BY_NAME *)(image + lookups[i]))->Name, name) ==
                0)
                return (uintptr_t *)(image + from->FirstThunk) + i;
        }
    }
    return NULL;
}

void *os_library_behind(const char *importer, const char *symbol) {
    /* By address, because two DLLs of one name may be loaded. */
    char *image = os_loaded_library(importer);
    const uintptr_t *entry = image ? import_entry(image, symbol) : NULL;
    return entry ? module_at((const void *)*entry) : NULL;
}

typedef struct rebinding {
    const char *name;
    uintptr_t from, to;
} rebinding;

static int search_data(char *image, const rebinding *job) {
    int count = 0;
    const IMAGE_SECTION_HEADER *section = IMAGE_FIRST_SECTION(headers_of(image));
    for (int i = 0; i < headers_of(image)->FileHeader.NumberOfSections; i++, section++) {
        if (!(section->Characteristics & IMAGE_SCN_MEM_WRITE)) continue;
        uintptr_t *slot = (uintptr_t *)(image + section->VirtualAddress);
        for (size_t left = section->Misc.VirtualSize / sizeof *slot; left; left--, slot++) {
            if (__atomic_load_n(slot, __ATOMIC_RELAXED) != job->from) continue;
            /* A module may have protected part of a section since it loaded. */
            MEMORY_BASIC_INFORMATION page;
            if (!VirtualQuery(slot, &page, sizeof page) ||
                !(page.Protect & (PAGE_READWRITE | PAGE_WRITECOPY)))
                continue;
            __atomic_store_n(slot, job->to, __ATOMIC_RELEASE);
            count++;
        }
    }
    return count;
}

static int search_imports(char *image, const rebinding *job) {
    uintptr_t *entry = import_entry(image, job->name);
    MEMORY_BASIC_INFORMATION page;
    if (!entry || *entry == job->to || !VirtualQuery(entry, &page, sizeof page)) return 0;
    /* A linker may put the table among code, which other threads are running. */
    bool code =
        page.Protect & (PAGE_EXECUTE_READ | PAGE_EXECUTE_READWRITE | PAGE_EXECUTE_WRITECOPY);
    DWORD protection = code ? PAGE_EXECUTE_READWRITE : PAGE_READWRITE;
    if (!VirtualProtect(entry, sizeof *entry, protection, &protection)) return 0;
    __atomic_store_n(entry, job->to, __ATOMIC_RELEASE);
    VirtualProtect(entry, sizeof *entry, protection, &protection);
    return 1;
}

static bool name_matches(HMODULE module, const char *const *prefixes) {
    char path[3 * LONG_PATH];
    os_library_path(module, path, sizeof path);
    const char *slash = strrchr(path, '\\');
    const char *name = slash ? slash + 1 : path;
    while (*prefixes && _strnicmp(name, *prefixes, strlen(*prefixes)) != 0) prefixes++;
    return *prefixes != NULL;
}

static int rebind(const char *const *prefixes, int (*search)(char *, const rebinding *),
                  const rebinding *job) {
    DWORD bytes = 0;
    K32EnumProcessModules(GetCurrentProcess(), NULL, 0, &bytes);
    size_t capacity = (bytes / sizeof(HMODULE)) + SPARE_MODULES;
    HMODULE *modules = (HMODULE *)calloc(capacity, sizeof(HMODULE));
    if (!modules) return 0;
    K32EnumProcessModules(GetCurrentProcess(), modules, (DWORD)(capacity * sizeof(HMODULE)),
                          &bytes);
    int count = 0;
    for (size_t i = 0; i < capacity && modules[i]; i++) {
        HMODULE module = name_matches(modules[i], prefixes) ? module_at(modules[i]) : NULL;
        if (!module) continue;
        count += search((char *)module, job);
        FreeLibrary(module);
    }
    free((void *)modules);
    return count;
}

int os_rebind_data(const char *const *prefixes, os_function from, os_function to) {
    return rebind(prefixes, search_data, &(rebinding){NULL, (uintptr_t)from, (uintptr_t)to});
}

int os_rebind_import(const char *const *prefixes, const char *name, os_function to) {
    return rebind(prefixes, search_imports, &(rebinding){name, 0, (uintptr_t)to});
}
