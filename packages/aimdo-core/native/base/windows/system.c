/* Threads, the clock and host memory on Windows. */
#include <process.h>
#include <stdlib.h>
#include <windows.h>

#include "base/os.h"
#include "base/status.h"

#define NS_PER_SECOND 1000000000U
#define NS_PER_MS 1000000U
#define NS_PER_TIMER_UNIT 100U
#define HIGH_RESOLUTION_TIMER 2

_Static_assert(sizeof(SRWLOCK) <= sizeof(os_mutex), "os_mutex is too small");
_Static_assert(sizeof(CONDITION_VARIABLE) <= sizeof(os_cond), "os_cond is too small");

void os_lock(os_mutex *mutex) { AcquireSRWLockExclusive((SRWLOCK *)mutex); }

bool os_try_lock(os_mutex *mutex) { return TryAcquireSRWLockExclusive((SRWLOCK *)mutex) != 0; }

void os_unlock(os_mutex *mutex) { ReleaseSRWLockExclusive((SRWLOCK *)mutex); }

void os_wait(os_cond *cond, os_mutex *mutex) {
    SleepConditionVariableSRW((CONDITION_VARIABLE *)cond, (SRWLOCK *)mutex, INFINITE, 0);
}

void os_wait_at_most(os_cond *cond, os_mutex *mutex, uint64_t duration_ns) {
    DWORD ms = (DWORD)(duration_ns / NS_PER_MS) + 1;
    SleepConditionVariableSRW((CONDITION_VARIABLE *)cond, (SRWLOCK *)mutex, ms, 0);
}

void os_wake_all(os_cond *cond) { WakeAllConditionVariable((CONDITION_VARIABLE *)cond); }

struct os_thread {
    HANDLE handle;
    void (*run)(void *);
    void *argument;
};

static unsigned __stdcall thread_main(void *argument) {
    os_thread *thread = argument;
    thread->run(thread->argument);
    return 0;
}

os_thread *os_thread_start(void (*run)(void *), void *argument) {
    os_thread *thread = malloc(sizeof *thread);
    if (!thread) return NULL;
    *thread = (os_thread){.run = run, .argument = argument};
    thread->handle = (HANDLE)_beginthreadex(NULL, 0, thread_main, thread, 0, NULL);
    if (thread->handle) return thread;
    free(thread);
    return NULL;
}

void os_thread_join(os_thread *thread) {
    WaitForSingleObject(thread->handle, INFINITE);
    CloseHandle(thread->handle);
    free(thread);
}

/* ntdll's SYSTEM_THREAD_INFORMATION. Threads' times advance only with the clock's tick. */
typedef struct thread_figures {
    int64_t times[3];
    ULONG wait_time;
    void *start_address, *process, *thread;
    LONG priorities[2];
    ULONG context_switches, state, wait_reason;
} thread_figures;
typedef LONG(WINAPI *query_thread)(HANDLE, int, void *, ULONG, ULONG *);
enum { THREAD_FIGURES = 40, THREAD_TERMINATED = 4, THREAD_WAITING = 5 };

bool os_thread_is_running(uint64_t id, uint64_t *progress) {
    FARPROC found = GetProcAddress(GetModuleHandleW(L"ntdll.dll"), "NtQueryInformationThread");
    query_thread query = (query_thread)(os_function)found;
    HANDLE thread = OpenThread(THREAD_QUERY_INFORMATION, FALSE, (DWORD)id);
    thread_figures figures = {0};
    bool known = thread && query(thread, THREAD_FIGURES, &figures, sizeof figures, NULL) >= 0;
    if (thread) CloseHandle(thread);
    /* If nothing is known, it may have run. */
    *progress = known ? figures.context_switches : GetTickCount64();
    return known && figures.state != THREAD_WAITING && figures.state != THREAD_TERMINATED;
}

unsigned os_cpu_count(void) {
    DWORD count = GetActiveProcessorCount(ALL_PROCESSOR_GROUPS);
    return count ? count : 1;
}

bool os_can_fence_all_threads(void) { return true; }

void os_fence_all_threads(void) { FlushProcessWriteBuffers(); }

uint64_t os_now_ns(void) {
    LARGE_INTEGER now;
    LARGE_INTEGER frequency;
    QueryPerformanceCounter(&now);
    QueryPerformanceFrequency(&frequency);
    uint64_t ticks = (uint64_t)now.QuadPart;
    uint64_t per_second = (uint64_t)frequency.QuadPart;
    return (ticks / per_second * NS_PER_SECOND) + (ticks % per_second * NS_PER_SECOND / per_second);
}

void os_sleep_ns(uint64_t duration_ns) {
    /* Sleep() goes by a tick of up to 16 ms, and may end early. */
    HANDLE timer = CreateWaitableTimerExW(NULL, NULL, HIGH_RESOLUTION_TIMER, TIMER_ALL_ACCESS);
    uint64_t now = os_now_ns();
    for (uint64_t end = now + duration_ns; now < end; now = os_now_ns()) {
        LARGE_INTEGER due = {.QuadPart = -(LONGLONG)((end - now) / NS_PER_TIMER_UNIT) - 1};
        if (timer && SetWaitableTimer(timer, &due, 0, NULL, NULL, FALSE))
            WaitForSingleObject(timer, INFINITE);
        else
            Sleep((DWORD)((end - now) / NS_PER_MS) + 1);
    }
    if (timer) CloseHandle(timer);
}

size_t os_page_bytes(void) {
    SYSTEM_INFO system;
    GetSystemInfo(&system);
    return system.dwPageSize;
}

/* Handles have no limit to speak of. */
uint64_t os_allow_more_files(uint64_t count) {
    (void)count;
    return UINT64_MAX;
}

static uint64_t job_limit_bytes(void) {
    uint64_t limit = UINT64_MAX;
    JOBOBJECT_EXTENDED_LIMIT_INFORMATION job = {0};
    QueryInformationJobObject(NULL, JobObjectExtendedLimitInformation, &job, sizeof job, NULL);
    DWORD flags = job.BasicLimitInformation.LimitFlags;
    if (flags & JOB_OBJECT_LIMIT_JOB_MEMORY) limit = job.JobMemoryLimit;
    if (flags & JOB_OBJECT_LIMIT_PROCESS_MEMORY) limit = least(limit, job.ProcessMemoryLimit);
    return limit;
}

os_ram os_measure_ram(void) {
    MEMORYSTATUSEX status = {.dwLength = sizeof status};
    GlobalMemoryStatusEx(&status);
    uint64_t total = least(status.ullTotalPhys, job_limit_bytes());
    uint64_t cacheable = least(status.ullAvailPhys, total);
    /* With a small page file, allocations fail at the commit limit while RAM is still free. */
    return (os_ram){total, least(cacheable, status.ullAvailPageFile), cacheable};
}

void *os_reserve(size_t size) { return VirtualAlloc(NULL, size, MEM_RESERVE, PAGE_NOACCESS); }

bool os_commit(void *address, size_t size) {
    return VirtualAlloc(address, size, MEM_COMMIT, PAGE_READWRITE) != NULL;
}

bool os_decommit(void *address, size_t size) { return VirtualFree(address, size, MEM_DECOMMIT); }

void os_unreserve(void *address, size_t size) {
    (void)size;
    VirtualFree(address, 0, MEM_RELEASE);
}

/* There is no fork. */
void os_keep_from_children(void *address, size_t size) {
    (void)address;
    (void)size;
}

/* They need a privilege, and cannot be committed in part. */
void os_prefer_huge_pages(void *address, size_t size) {
    (void)address;
    (void)size;
}

void *os_share_memory(const char *name, size_t size) {
    /* Names belong to the logon session. The handle stays open, or the name would go. */
    HANDLE section =
        CreateFileMappingA(INVALID_HANDLE_VALUE, NULL, PAGE_READWRITE, 0, (DWORD)size, name);
    return section ? MapViewOfFile(section, FILE_MAP_WRITE, 0, 0, size) : NULL;
}
