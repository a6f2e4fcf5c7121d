/* Our own files among CRIU's images. A capture may lack any of them. */
#include <errno.h>
#include <fcntl.h>
#include <stdlib.h>
#include <unistd.h>

#include "aenv.h"

int aenv_append(int images, const char *name, const void *data, size_t size)
{
	int fd = openat(images, name, O_WRONLY | O_CREAT | O_APPEND, 0644);
	ssize_t count = 0;

	if (fd < 0)
		return -1;
	for (size_t done = 0; count >= 0 && done < size; done += count)
		count = write(fd, (const char *)data + done, size - done);
	return close(fd) || count < 0 ? -1 : 0;
}

/* Sets `data` to memory that is never freed, and returns its size. */
ssize_t aenv_load(int images, const char *name, void **data)
{
	int fd = openat(images, name, O_RDONLY);
	ssize_t size;

	if (fd < 0)
		return errno == ENOENT ? 0 : -1;
	size = lseek(fd, 0, SEEK_END);
	if (!(*data = malloc(size + 1)) || pread(fd, *data, size, 0) != size)
		size = -1;
	close(fd);
	return size;
}
