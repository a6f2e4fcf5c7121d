/*
 * Finding the pages of a large process that have changed since the last full dump, its base.
 *
 * CRIU's own tracking needs soft-dirty bits, which many kernels lack, and cannot start from a restore. Since Linux
 * 6.7 a userfaultfd can do the same unseen: the kernel takes a page's write protection off at the first write, and
 * tells nobody. So each page that the base holds is protected, and a page that still is need not be saved again.
 *
 * The nodelet takes the descriptors from us, and shows the base to later dumps as the folder `parent`. Whatever goes
 * wrong here, or closes a descriptor, only leaves pages unprotected, and those are saved.
 */
#include <fcntl.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/ioctl.h>
#include <sys/mman.h>
#include <sys/syscall.h>
#include <unistd.h>

#include <compel/infect.h>

#include "fdstore.h"
#include "image.h"
#include "pagemap.h"
#include "servicefd.h"

#include "aenv.h"

/* The guest's ids of its large processes. */
#define IMAGE "aenv-large"
/* In the working folder: a line with the host's id of each tracked process, and our descriptor for it. */
#define TRACKED "tracked"
/* Of private memory. Below that, a copy costs less than the faults at first writes. */
#define LEAST_KIB (16 << 10)
#define MOST_PROCESSES 64

/* From linux/userfaultfd.h, of which CRIU has an older copy. */
#define FLAGS (O_CLOEXEC | 1 /* UFFD_USER_MODE_ONLY */)
#define API _IOWR(0xAA, 0x3F, uint64_t[3])
#define REGISTER _IOWR(0xAA, 0x00, uint64_t[4])
#define WRITEPROTECT _IOWR(0xAA, 0x06, uint64_t[3])
#define API_VERSION 0xAA
#define FEATURES (1 << 13 /* WP_UNPOPULATED */ | 1 << 15 /* WP_ASYNC */)
#define REGISTER_MODE_WP 2
#define WRITEPROTECT_MODE_WP 1

static pid_t *large;
static size_t large_count;
/* For each of those, shared with the restored tasks: where its descriptor is in CRIU's store, plus one. */
static int *stored;

static bool has_base(void)
{
	return !faccessat(get_service_fd(IMG_FD_OFF), CR_PARENT_LINK, F_OK, 0);
}

/* Moves on to the next private anonymous mapping that could be registered. */
static bool register_next(int tracker, FILE *maps, uint64_t *start, uint64_t *end)
{
	static char *line;
	static size_t size;
	unsigned long inode;
	char access[5];

	while (getline(&line, &size, maps) > 0)
		if (sscanf(line, "%lx-%lx %4s %*x %*s %lu", start, end, access, &inode) == 4 && access[3] == 'p' && !inode &&
		    !ioctl(tracker, REGISTER, (uint64_t[4]){ *start, *end - *start, REGISTER_MODE_WP }))
			return true;
	return false;
}

/* The process must be stopped, with the memory that the images describe. */
static void track(pid_t pid, pid_t id, int tracker)
{
	uint32_t in_base = has_base() ? PE_PARENT : PE_PRESENT;
	struct page_read pages;
	uint64_t start, end;
	FILE *maps, *list;
	char path[32];
	int next = 0;

	snprintf(path, sizeof(path), "/proc/%d/maps", pid);
	if (ioctl(tracker, API, (uint64_t[3]){ API_VERSION, FEATURES }) || open_page_read(id, &pages, PR_TASK) <= 0)
		return;
	if ((maps = fopen(path, "r"))) {
		while (register_next(tracker, maps, &start, &end))
			for (; next < pages.nr_pmes && pages.pmes[next]->vaddr < end; next++) {
				PagemapEntry *run = pages.pmes[next];
				uint64_t run_end = run->vaddr + pagemap_len(run);
				uint64_t from = max(start, run->vaddr), to = min(end, run_end);

				if (run->flags & in_base && from < to)
					ioctl(tracker, WRITEPROTECT, (uint64_t[3]){ from, to - from, WRITEPROTECT_MODE_WP });
				if (run_end > end)
					break;
			}
		fclose(maps);
	}
	pages.close(&pages);
	if ((list = fopen(TRACKED, "a"))) {
		fprintf(list, "%d %d\n", pid, tracker);
		fclose(list);
	}
}

/* After a process's memory is saved. Only the process itself can make a userfaultfd for that memory. */
int aenv_track_dumped(struct parasite_ctl *process, pid_t pid, pid_t id)
{
	char status[4096];
	long theirs, closed;
	int handle, ours;

	if (large_count == MOST_PROCESSES || !compel_mode_native(process) ||
	    !aenv_read_proc(pid, "status", status, sizeof(status)) || atol(aenv_field(status, "RssAnon")) < LEAST_KIB)
		return 0;
	large_count++;
	if (aenv_append(get_service_fd(IMG_FD_OFF), IMAGE, &id, sizeof(id)))
		return -1;
	if (has_base())
		return 0;
	if (compel_syscall(process, SYS_userfaultfd, &theirs, FLAGS, 0, 0, 0, 0, 0))
		return -1;
	if (theirs < 0)
		return 0;
	handle = syscall(SYS_pidfd_open, pid, 0);
	ours = syscall(SYS_pidfd_getfd, handle, theirs, 0);
	close(handle);
	if (compel_syscall(process, SYS_close, &closed, theirs, 0, 0, 0, 0, 0))
		return -1;
	if (ours >= 0)
		track(pid, id, ours);
	return 0;
}

int aenv_load_large(int images)
{
	ssize_t size = aenv_load(images, IMAGE, (void **)&large);

	if (size <= 0)
		return size;
	large_count = size / sizeof(*large);
	stored = mmap(NULL, large_count * sizeof(*stored), PROT_READ | PROT_WRITE, MAP_SHARED | MAP_ANONYMOUS, -1, 0);
	return stored == MAP_FAILED ? -1 : 0;
}

/* In the task that is about to become the process with that id. */
void aenv_offer_tracker(pid_t id)
{
	int tracker;

	for (size_t i = 0; i < large_count; i++)
		if (large[i] == id && (tracker = syscall(SYS_userfaultfd, FLAGS)) >= 0) {
			stored[i] = fdstore_add(tracker) + 1;
			close(tracker);
		}
}

void aenv_track_restored(pid_t (*host_id)(pid_t))
{
	int tracker;

	for (size_t i = 0; i < large_count; i++)
		if (stored[i] && (tracker = fdstore_get(stored[i] - 1)) >= 0)
			track(host_id(large[i]), large[i], tracker);
}
