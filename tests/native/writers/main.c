/* A guarded file meets writers, forks and new names. Its bytes survive, or reading them fails. */
#define _GNU_SOURCE
#include <fcntl.h>
#include <stdio.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/resource.h>
#include <sys/stat.h>
#include <sys/wait.h>
#include <unistd.h>

#include "../check.h"
#include "host/file_guard.h"

#define SIZE 65536U
#define MORE_THAN_KEEP_HANDLES 10

static char path[OS_PATH_BYTES], other_path[OS_PATH_BYTES];
static unsigned char original[SIZE];
static const unsigned char ZEROS[SIZE];

static void write_to(const char *name, const void *bytes, size_t size) {
    int writer = open(name, O_WRONLY | O_CREAT | O_TRUNC | O_CLOEXEC, S_IRUSR | S_IWUSR);
    REQUIRE(writer >= 0 && write(writer, bytes, size) == (ssize_t)size);
    if (writer >= 0) close(writer);
}

static void overwrite(const char *name) { write_to(name, "new", 3); }

static aimdo_file *open_new(void) {
    unlink(path);
    write_to(path, original, SIZE);
    aimdo_file *file = NULL;
    if (aimdo_file_open(path, &file)) abort();
    return file;
}

static aimdo_file *open_guarded(void) {
    aimdo_file *file = open_new();
    aimdo_file_guard(file, path, NULL, 0);
    REQUIRE(file->safety == AIMDO_FILE_GUARDED);
    return file;
}

/* The system gives no notice of a writer who has it open already. */
static aimdo_file *open_without_notice(void) {
    aimdo_file *file = open_new();
    int writer = open(path, O_WRONLY | O_CLOEXEC);
    aimdo_file_guard(file, path, NULL, 0);
    if (writer >= 0) close(writer);
    REQUIRE(file->safety == AIMDO_FILE_UNGUARDED);
    return file;
}

static int read_at(const aimdo_file *file, uint64_t offset, uint64_t size) {
    static unsigned char bytes[SIZE];
    memset(bytes, 0, SIZE);
    int status = aimdo_file_read(file, &offset, 1, size, bytes);
    REQUIRE(status != AIMDO_OK || !memcmp(bytes, original + offset, size));
    return status;
}

static bool holds(const void *view, const void *expected) {
    return view && !memcmp(view, expected, SIZE);
}

static void require_whole(aimdo_file *file) {
    REQUIRE(read_at(file, 0, SIZE) == AIMDO_OK);
    REQUIRE(read_at(file, SIZE - 1, 2) == AIMDO_FILE_FAILED);
    REQUIRE(read_at(file, 2ULL * SIZE, 1) == AIMDO_FILE_FAILED);
    file_uncache(file, 0, SIZE);
    REQUIRE(holds(aimdo_file_view(file), original));
    REQUIRE(holds(aimdo_file_read_only_view(file), original));
    void *again = file_map(file, 0, SIZE);
    REQUIRE(holds(again, original));
    os_unmap(again, SIZE);
}

static void require_lost(aimdo_file *file) {
    REQUIRE(file->safety == AIMDO_FILE_LOST && read_at(file, 0, 1) == AIMDO_FILE_FAILED);
    REQUIRE(holds(aimdo_file_view(file), ZEROS) && holds(aimdo_file_read_only_view(file), ZEROS));
}

static void writer_leaves_a_copy(void) {
    aimdo_file *file = open_guarded();
    aimdo_file_copy_aside(file);
    REQUIRE(file->safety == AIMDO_FILE_GUARDED);
    overwrite(path);
    REQUIRE(file_is_copied(file));
    require_whole(file);
    aimdo_file_close(file);
}

static void no_room_for_the_copy(void) {
    aimdo_file *file = open_guarded();
    struct rlimit usual;
    REQUIRE(!getrlimit(RLIMIT_FSIZE, &usual));
    REQUIRE(!setrlimit(RLIMIT_FSIZE, &(struct rlimit){SIZE / 2, usual.rlim_max}));
    overwrite(path);
    REQUIRE(!setrlimit(RLIMIT_FSIZE, &usual));
    require_lost(file);
    aimdo_file_close(file);
}

static void copy_without_notice(void) {
    aimdo_file *file = open_without_notice();
    aimdo_file_copy_aside(file);
    overwrite(path);
    require_whole(file);
    aimdo_file_close(file);

    file = open_without_notice();
    overwrite(path);
    aimdo_file_copy_aside(file);
    REQUIRE(!file_is_copied(file) && read_at(file, 0, SIZE) == AIMDO_FILE_FAILED);
    aimdo_file_close(file);
}

static void empty_file_is_not_guarded(void) {
    write_to(path, "", 0);
    aimdo_file *file = NULL;
    if (aimdo_file_open(path, &file)) abort();
    aimdo_file_guard(file, path, NULL, 0);
    aimdo_file_copy_aside(file);
    aimdo_file_guard_after_fork(file);
    aimdo_file_spare_handle(file);
    REQUIRE(file->safety == AIMDO_FILE_UNGUARDED && !aimdo_file_page_out_view(file));
    REQUIRE(read_at(file, 0, 1) == AIMDO_FILE_FAILED);
    aimdo_file_close(file);
}

static void name_of_another_file_is_not_watched(void) {
    const char *const names[] = {other_path, "no such file"};
    overwrite(other_path);
    for (size_t i = 0; i < sizeof names / sizeof *names; i++) {
        aimdo_file *file = open_new();
        aimdo_file_guard(file, names[i], NULL, 0);
        REQUIRE(file->safety == AIMDO_FILE_UNGUARDED);
        aimdo_file_close(file);
    }
}

static void read_without_a_handle(void) {
    aimdo_file *files[MORE_THAN_KEEP_HANDLES];
    for (int i = 0; i < MORE_THAN_KEEP_HANDLES; i++)
        aimdo_file_spare_handle(files[i] = open_guarded());
    aimdo_file *last = files[MORE_THAN_KEEP_HANDLES - 1];
    REQUIRE(last->handle_closed);
    require_whole(last);
    REQUIRE(!rename(path, other_path));
    overwrite(path);
    for (int i = 0; i < MORE_THAN_KEEP_HANDLES; i++) require_whole(files[i]);
    overwrite(other_path);
    require_whole(last);
    for (int i = 0; i < MORE_THAN_KEEP_HANDLES; i++) aimdo_file_close(files[i]);
}

static void joined_file_fails_with_any_part(void) {
    aimdo_file *sound = open_guarded();
    aimdo_file *parts[] = {sound, sound, open_new(), sound};
    const uint64_t offsets[] = {0, 100, 200, 300};
    const uint64_t sizes[] = {100, 100, 100, 100};
    aimdo_file *joined = NULL;
    if (aimdo_file_join(parts, offsets, sizes, 4, &joined)) abort();
    file_uncache(joined, 0, 400);
    REQUIRE(read_at(joined, 150, 200) == AIMDO_OK);
    overwrite(path);
    REQUIRE(read_at(joined, 150, 200) == AIMDO_FILE_FAILED);
    aimdo_file_close(joined);
    aimdo_file_close(parts[2]);
    aimdo_file_close(sound);
}

static void uploads_read_its_pages_until_a_writer_comes(void) {
    aimdo_device *device = NULL;
    if (aimdo_device_open(0, &device)) abort();
    aimdo_file *file = open_guarded();
    void *stream = aimdo_sim_create_stream();
    REQUIRE(file_begin_queuing(file, false, device, stream));
    file_end_queuing(file);
    REQUIRE(!file_begin_queuing(file, false, NULL, stream)); /* a writer waits for one device */
    overwrite(path);
    REQUIRE(!file_begin_queuing(file, false, device, stream));
    REQUIRE(file_begin_queuing(file, true, device, stream));
    file_end_queuing(file);
    REQUIRE(file->queuing == 0);
    aimdo_file_close(file);
}

static void copy_goes_elsewhere_if_it_must(void) {
    const char *const names[] = {"/no such folder/file", "/dev/shm/file"};
    for (size_t i = 0; i < sizeof names / sizeof *names; i++) {
        aimdo_file *file = open_new();
        os_views views = {.shared = aimdo_file_read_only_view(file), .size = SIZE};
        REQUIRE(!os_detach_views(&views, names[i], 0));
        REQUIRE(os_detach_views(&views, names[i], UINT64_MAX));
        overwrite(path);
        REQUIRE(holds(views.shared, original));
        aimdo_file_close(file);
    }
}

/* Runs `child` in a fork, which guards the file anew. */
static void in_child(aimdo_file *file, void (*child)(aimdo_file *)) {
    pid_t number = fork();
    if (!number) {
        child(file);
        aimdo_file_close(file);
        exit(failures != 0); // NOLINT(concurrency-mt-unsafe): it writes the coverage counts
    }
    int status = -1;
    REQUIRE(number > 0 && waitpid(number, &status, 0) == number && status == 0);
    aimdo_file_close(file);
}

static void survive_a_writer(aimdo_file *file) {
    aimdo_file_guard_after_fork(file);
    overwrite(path);
    require_whole(file);
}

static void survive_under_a_new_name(aimdo_file *file) {
    REQUIRE(!rename(path, other_path));
    aimdo_file_guard_after_fork(file);
    overwrite(other_path);
    require_whole(file);
}

static void survive_with_no_name(aimdo_file *file) {
    REQUIRE(!unlink(path));
    survive_a_writer(file);
}

static void miss_a_writer(aimdo_file *file) {
    overwrite(path);
    aimdo_file_guard_after_fork(file);
    require_lost(file);
}

static void miss_a_writer_of_the_same_size(aimdo_file *file) {
    write_to(path, ZEROS, SIZE);
    REQUIRE(!utimensat(AT_FDCWD, path, (struct timespec[]){{1, 0}, {1, 0}}, 0));
    aimdo_file_guard_after_fork(file);
    require_lost(file);
}

static void keep_a_lent_mapping(aimdo_file *file) {
    aimdo_file_guard_after_fork(file);
    overwrite(path);
    REQUIRE(holds(file->views.copy_on_write, original));
}

static void forks(void) {
    in_child(open_guarded(), survive_a_writer);
    in_child(open_guarded(), survive_under_a_new_name);
    in_child(open_guarded(), survive_with_no_name);
    in_child(open_guarded(), miss_a_writer);
    in_child(open_guarded(), miss_a_writer_of_the_same_size);
    aimdo_file *file = open_guarded();
    overwrite(path);
    in_child(file, survive_a_writer);

    file = open_new();
    void *mapping = os_map_copy_on_write(file->system, SIZE);
    aimdo_file_guard(file, path, mapping, SIZE);
    in_child(file, keep_a_lent_mapping);
    REQUIRE(holds(mapping, original));
    os_unmap(mapping, SIZE);
}

/* Takes a folder, and then anything to leave out the forks. */
int main(int count, char **arguments) {
    if (count < 2) return 2;
    (void)snprintf(path, sizeof path, "%s/file", arguments[1]);
    (void)snprintf(other_path, sizeof other_path, "%s/other", arguments[1]);
    unsigned seed = 1;
    for (size_t i = 0; i < SIZE; i++) original[i] = (unsigned char)next_random(&seed, 256);

    writer_leaves_a_copy();
    no_room_for_the_copy();
    copy_without_notice();
    empty_file_is_not_guarded();
    name_of_another_file_is_not_watched();
    read_without_a_handle();
    joined_file_fails_with_any_part();
    copy_goes_elsewhere_if_it_must();
    if (count == 2) forks();
    uploads_read_its_pages_until_a_writer_comes();
    return failures != 0;
}
