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
    aimdo_file_guard(file, path);
    REQUIRE(file->safety == AIMDO_FILE_GUARDED);
    return file;
}

/* The system gives no notice of a writer who has it open already. */
static aimdo_file *open_without_notice(void) {
    aimdo_file *file = open_new();
    int writer = open(path, O_WRONLY | O_CLOEXEC);
    aimdo_file_guard(file, path);
    if (writer >= 0) close(writer);
    REQUIRE(file->safety == AIMDO_FILE_UNGUARDED);
    return file;
}

static int read_at(aimdo_file *file, uint64_t offset, uint64_t size) {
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
    REQUIRE(holds(aimdo_file_read_only_view(file), original));
    void *again = file_map(file, 0, SIZE);
    REQUIRE(holds(again, original));
    os_unmap(again, SIZE);
}

static void require_lost(aimdo_file *file) { REQUIRE(read_at(file, 0, 1) == AIMDO_FILE_FAILED); }

static void set_date(time_t seconds) {
    REQUIRE(!utimensat(AT_FDCWD, path, (struct timespec[]){{seconds, 0}, {seconds, 0}}, 0));
}

static void open_for_writing(void) {
    int writer = open(path, O_WRONLY | O_CLOEXEC);
    if (writer >= 0) close(writer);
}

static void writer_leaves_a_copy(void) {
    aimdo_file *file = open_guarded();
    overwrite(path);
    REQUIRE(file_is_copied(file));
    require_whole(file);
    aimdo_file_close(file);
}

static void with_limit(int kind, rlim_t limit, void (*action)(void)) {
    struct rlimit usual;
    REQUIRE(!getrlimit(kind, &usual));
    REQUIRE(!setrlimit(kind, &(struct rlimit){limit, usual.rlim_max}));
    action();
    REQUIRE(!setrlimit(kind, &usual));
}

static void no_room_on_any_disk(void) {
    aimdo_file *file = open_guarded();
    aimdo_file_view *view = aimdo_file_view_create(file, 0, SIZE);
    with_limit(RLIMIT_FSIZE, SIZE / 2, open_for_writing);
    overwrite(path);
    require_whole(file);
    REQUIRE(holds(aimdo_file_view_address(view), original));
    REQUIRE(!aimdo_file_view_create(file, 0, SIZE));
    aimdo_file_view_destroy(view);
    aimdo_file_close(file);
}

/* A size that fits nowhere stands for a lack of room. */
static void no_room_at_all(void) {
    aimdo_file *file = open_guarded();
    os_file copy;
    REQUIRE(!os_detach_view((os_view){file->mapping, 1ULL << 60U, false}, path, UINT64_MAX, &copy));
    void *mapping = file->mapping;
    os_lock(&file->lock);
    file->mapping = NULL; /* so the copy fails */
    os_unlock(&file->lock);
    open_for_writing();
    os_lock(&file->lock);
    file->mapping = mapping;
    os_unlock(&file->lock);
    REQUIRE(aimdo_file_safety_of(file) == AIMDO_FILE_UNGUARDED);
    require_whole(file);
    write_to(path, ZEROS, SIZE);
    require_lost(file);
    aimdo_file_close(file);
}

static void new_date_is_harmless_only_under_a_local_lease(void) {
    aimdo_file *file = open_guarded();
    set_date(1);
    require_whole(file);
    file->remote = true;
    require_whole(file);
    set_date(2);
    require_lost(file);
    aimdo_file_close(file);
}

static void without_notice_only_names_and_modes_may_change(void) {
    aimdo_file *file = open_new();
    set_date(1);
    aimdo_file_close(file);
    if (aimdo_file_open(path, &file)) abort();
    int writer = open(path, O_WRONLY | O_CLOEXEC);
    aimdo_file_guard(file, path);
    REQUIRE(!chmod(path, S_IRWXU));
    require_whole(file);
    REQUIRE(!rename(path, other_path));
    require_whole(file);
    REQUIRE(!link(other_path, path));
    require_whole(file);
    os_sleep_ns(20000000);
    REQUIRE(writer >= 0 && write(writer, "new", 3) == 3);
    if (writer >= 0) close(writer);
    set_date(1);
    require_lost(file);
    REQUIRE(!unlink(other_path));
    require_lost(file);
    aimdo_file_close(file);
}

static void views_keep_their_own_bytes(void) {
    aimdo_file *file = open_guarded();
    REQUIRE(!aimdo_file_view_create(file, 1, SIZE));
    aimdo_file_view *views[4];
    for (int i = 0; i < 4; i++) views[i] = aimdo_file_view_create(file, 0, SIZE);
    memset(aimdo_file_view_address(views[1]), 0, SIZE);
    REQUIRE(aimdo_file_view_is_unwritten(views[0]) && !aimdo_file_view_is_unwritten(views[1]));
    REQUIRE(aimdo_file_view_detach(views[2]) == AIMDO_OK);
    overwrite(path);
    aimdo_file_view_destroy(views[3]);
    views[3] = aimdo_file_view_create(file, 0, SIZE);
    REQUIRE(!aimdo_file_view_is_unwritten(views[1]));
    for (int i = 0; i < 4; i++) {
        REQUIRE(aimdo_file_view_detach(views[i]) == AIMDO_OK);
        REQUIRE(holds(aimdo_file_view_address(views[i]), i == 1 ? ZEROS : original));
        aimdo_file_view_destroy(views[i]);
    }
    unsigned char first = 0;
    REQUIRE(pread((int)aimdo_file_handle(file), &first, 1, 9) == 1 && first == original[9]);
    aimdo_file_close(file);
}

static void view_that_a_writer_has_reached_is_an_error(void) {
    for (size_t size = 3; size <= SIZE; size += SIZE - 3) {
        aimdo_file *file = open_without_notice();
        aimdo_file_view *view = aimdo_file_view_create(file, 0, SIZE);
        write_to(path, ZEROS, size);
        REQUIRE(aimdo_file_view_detach(view) == AIMDO_FILE_FAILED);
        aimdo_file_view_destroy(view);
        aimdo_file_close(file);
    }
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
    aimdo_file_guard(file, path);
    aimdo_file_copy_aside(file);
    aimdo_file_after_fork(file);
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
        aimdo_file_guard(file, names[i]);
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
        os_view view = {aimdo_file_read_only_view(file), SIZE, false};
        os_file copy;
        REQUIRE(!os_detach_view(view, names[i], 0, &copy));
        REQUIRE(os_detach_view(view, names[i], UINT64_MAX, &copy));
        os_file_close(copy);
        overwrite(path);
        REQUIRE(holds(view.address, original));
        aimdo_file_close(file);
    }
}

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
    aimdo_file_after_fork(file);
    aimdo_file_copy_aside(file);
    overwrite(path);
    require_whole(file);
}

static void make_no_copy_for_another_writer(aimdo_file *file) {
    aimdo_file_after_fork(file);
    require_whole(file);
    write_to(path, ZEROS, SIZE);
    REQUIRE(!file_is_copied(file));
    require_lost(file);
}

static void forks(void) {
    in_child(open_guarded(), survive_a_writer);
    in_child(open_guarded(), make_no_copy_for_another_writer);
    aimdo_file *file = open_guarded();
    overwrite(path);
    in_child(file, survive_a_writer);
}

/* Takes a folder, and then anything to leave out the forks. */
int main(int count, char **arguments) {
    if (count < 2) return 2;
    (void)snprintf(path, sizeof path, "%s/file", arguments[1]);
    (void)snprintf(other_path, sizeof other_path, "%s/other", arguments[1]);
    unsigned seed = 1;
    for (size_t i = 0; i < SIZE; i++) original[i] = (unsigned char)next_random(&seed, 256);

    writer_leaves_a_copy();
    no_room_on_any_disk();
    no_room_at_all();
    new_date_is_harmless_only_under_a_local_lease();
    without_notice_only_names_and_modes_may_change();
    views_keep_their_own_bytes();
    view_that_a_writer_has_reached_is_an_error();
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
