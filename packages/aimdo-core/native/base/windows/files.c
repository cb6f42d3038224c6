/* Files and their mappings on Windows. */
#include <stdlib.h>
#include <string.h>
#include <windows.h>

#include "base/os.h"

#define MAX_MOVE_BYTES (1U << 30U)

static uint64_t joined(DWORD high, DWORD low) { return ((uint64_t)high << 32U) | low; }

int os_file_open(const char *path, os_file *file) {
    int length = MultiByteToWideChar(CP_UTF8, 0, path, -1, NULL, 0);
    wchar_t *wide = calloc((size_t)length + 1, sizeof *wide);
    if (!wide) return ERROR_NOT_ENOUGH_MEMORY;
    MultiByteToWideChar(CP_UTF8, 0, path, -1, wide, length);
    /* Overlapped, or the workers' reads would take turns. */
    HANDLE handle = CreateFileW(wide, GENERIC_READ, FILE_SHARE_READ | FILE_SHARE_DELETE, NULL,
                                OPEN_EXISTING, FILE_FLAG_OVERLAPPED, NULL);
    int error = handle == INVALID_HANDLE_VALUE ? (int)GetLastError() : 0;
    free(wide);
    file->handle = (intptr_t)handle;
    return error;
}

int os_file_describe(os_file file, os_file_state *state) {
    BY_HANDLE_FILE_INFORMATION info;
    if (!GetFileInformationByHandle((HANDLE)file.handle, &info)) return (int)GetLastError();
    state->size = joined(info.nFileSizeHigh, info.nFileSizeLow);
    state->written_at =
        joined(info.ftLastWriteTime.dwHighDateTime, info.ftLastWriteTime.dwLowDateTime);
    state->changed_at = state->attributes = 0; /* they only serve to notice writers */
    state->volume = info.dwVolumeSerialNumber;
    state->number = joined(info.nFileIndexHigh, info.nFileIndexLow);
    return 0;
}

typedef BOOL (*mover)(HANDLE, void *, DWORD, OVERLAPPED *);

static BOOL begin_read(HANDLE handle, void *memory, DWORD count, OVERLAPPED *request) {
    return ReadFile(handle, memory, count, NULL, request);
}

static BOOL begin_write(HANDLE handle, void *memory, DWORD count, OVERLAPPED *request) {
    return WriteFile(handle, memory, count, NULL, request);
}

static int move(mover begin, os_file file, uint64_t offset, void *memory, uint64_t *size) {
    HANDLE handle = (HANDLE)file.handle;
    OVERLAPPED request = {.Offset = (DWORD)offset, .OffsetHigh = (DWORD)(offset >> 32U)};
    request.hEvent = CreateEventW(NULL, TRUE, FALSE, NULL);
    if (!request.hEvent) return (int)GetLastError();
    DWORD count = *size < MAX_MOVE_BYTES ? (DWORD)*size : MAX_MOVE_BYTES;
    bool begun = begin(handle, memory, count, &request) || GetLastError() == ERROR_IO_PENDING;
    DWORD error = begun && GetOverlappedResult(handle, &request, &count, TRUE) ? 0 : GetLastError();
    CloseHandle(request.hEvent);
    *size = error ? 0 : count;
    return error == ERROR_HANDLE_EOF ? 0 : (int)error;
}

int os_file_read(os_file file, uint64_t offset, void *destination, uint64_t *size) {
    return move(begin_read, file, offset, destination, size);
}

/* FILE_FLAG_RANDOM_ACCESS would also make the cache hold on to what it has read. */
int os_file_read_exactly(os_file file, uint64_t offset, void *destination, uint64_t *size) {
    return os_file_read(file, offset, destination, size);
}

static _Thread_local uint64_t direct_bytes;

/* The flag belongs to a handle, and opening costs little beside such a read. */
int os_file_read_direct(os_file file, uint64_t offset, void *destination, uint64_t *size) {
    HANDLE direct =
        ReOpenFile((HANDLE)file.handle, GENERIC_READ, FILE_SHARE_READ | FILE_SHARE_DELETE,
                   FILE_FLAG_OVERLAPPED | FILE_FLAG_NO_BUFFERING);
    if (direct == INVALID_HANDLE_VALUE) return (int)GetLastError();
    int error = os_file_read((os_file){(intptr_t)direct}, offset, destination, size);
    CloseHandle(direct);
    direct_bytes += *size;
    return error;
}

uint64_t os_thread_disk_bytes(void) { return direct_bytes; }

bool os_file_is_cached(os_file file, uint64_t offset, uint64_t size) {
    (void)file, (void)offset, (void)size;
    return false;
}

int os_file_write(os_file file, uint64_t offset, const void *source, uint64_t *size) {
    return move(begin_write, file, offset, (void *)source, size);
}

/* Windows has no such hint for a handle that is already open. */
void os_file_uncache(os_file file, uint64_t offset, uint64_t size) {
    (void)file;
    (void)offset;
    (void)size;
}

void os_file_close(os_file file) { CloseHandle((HANDLE)file.handle); }

static void *map(os_file file, uint64_t offset, size_t size, DWORD protection, DWORD access) {
    HANDLE section = CreateFileMappingW((HANDLE)file.handle, NULL, protection, 0, 0, NULL);
    if (!section) return NULL;
    void *address = MapViewOfFile(section, access, (DWORD)(offset >> 32U), (DWORD)offset, size);
    CloseHandle(section);
    return address;
}

void *os_map_shared(os_file file, uint64_t offset, size_t size) {
    return map(file, offset, size, PAGE_READONLY, FILE_MAP_READ);
}

void os_read_mapping_exactly(void *address, size_t size) { (void)address, (void)size; }

void *os_map_copy_on_write(os_file file, uint64_t offset, size_t size) {
    return map(file, offset, size, PAGE_WRITECOPY, FILE_MAP_COPY);
}

void os_unmap(void *address, size_t size) {
    (void)size;
    UnmapViewOfFile(address);
}

bool os_page_out_mapping(void *address, size_t size) {
    /* That is what unlocking does to pages that are not locked. */
    return VirtualUnlock(address, size) || GetLastError() == ERROR_NOT_LOCKED;
}

bool os_copy_mapped(void *destination, const void *source, size_t size) {
    memcpy(destination, source, size);
    return true;
}

bool os_may_be_written(const void *address, size_t size) {
    (void)address, (void)size;
    return true;
}
