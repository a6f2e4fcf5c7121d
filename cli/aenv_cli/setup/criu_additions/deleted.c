/*
 * Where a deleted file or folder is put while it is opened again.
 *
 * CRIU puts it at its old path, and afterwards removes what is there. But the guest may have used that path
 * again, or deleted or replaced a folder on the way. So it goes into the deepest folder of that path that is
 * still one, under a name that is free.
 */
#include <errno.h>
#include <fcntl.h>
#include <libgen.h>
#include <limits.h>
#include <linux/openat2.h>
#include <search.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/syscall.h>
#include <unistd.h>

#include "aenv.h"

/* Leaves room for the endings that this file and CRIU add. */
#define MAX_NAME 200

/* 0 if the path is there, or else why not. */
static int look_up(int root, const char *path, int flags)
{
	struct open_how how = {
		.flags = O_PATH | O_NOFOLLOW | flags,
		.resolve = RESOLVE_BENEATH | RESOLVE_NO_SYMLINKS | RESOLVE_NO_XDEV,
	};
	int fd = syscall(SYS_openat2, root, *path ? path : ".", &how, sizeof(how));

	return fd < 0 ? errno : close(fd);
}

/* Both `path` and the result are relative to `mount`. Call it for every one before any is made. */
char *aenv_place_deleted(const char *mount, const char *path, unsigned id)
{
	static void *taken;
	const char *name = strrchr(path, '/') ? strrchr(path, '/') + 1 : path;
	char *folder = strndup(path, name - path), *place = NULL;
	int root = open(mount, O_PATH | O_DIRECTORY), length = name - path;

	while (folder && length && (length > PATH_MAX / 2 || look_up(root, folder, O_DIRECTORY))) {
		for (length--; length && folder[length - 1] != '/';)
			length--;
		folder[length] = 0;
	}
	if (folder && root >= 0 && asprintf(&place, "%s%.*s", folder, MAX_NAME, name) < 0)
		place = NULL;
	while (place && (look_up(root, place, 0) == 0 || tfind(place, &taken, (__compar_fn_t)strcmp))) {
		free(place);
		if (asprintf(&place, "%s%.*s.%u", folder, MAX_NAME, name, id++) < 0)
			place = NULL;
	}
	if (place)
		tsearch(place, &taken, (__compar_fn_t)strcmp);
	free(folder);
	close(root);
	return place;
}

/* A dump links a file that has lost its name, and later unlinks it. These two keep that out of the folder's times. */
static int noted = -1;
static struct stat before;

void aenv_note_folder_times(int root, const char *path)
{
	char *copy = strdup(path);

	noted = copy ? openat(root, dirname(copy), O_RDONLY | O_DIRECTORY) : -1;
	fstat(noted, &before);
	free(copy);
}

void aenv_reset_folder_times(void)
{
	int error = errno;

	futimens(noted, (struct timespec[]){ before.st_atim, before.st_mtim });
	close(noted);
	errno = error;
}
