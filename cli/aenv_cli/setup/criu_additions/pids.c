/* The pid that the guest gives out next. Without it a restored guest would use those of ended processes again. */
#include <fcntl.h>
#include <sched.h>
#include <stdio.h>
#include <sys/wait.h>
#include <unistd.h>

#include "aenv.h"

#define IMAGE "aenv-next-pid"

pid_t aenv_next_pid;

/* Only a process in that namespace can find out: by its own pid, which it then gives back. */
static int take_pid(void *unused)
{
	int last = open("/proc/sys/kernel/ns_last_pid", O_WRONLY);
	char text[16];

	aenv_next_pid = getpid();
	return write(last, text, sprintf(text, "%d", aenv_next_pid - 1)) < 0;
}

int aenv_save_next_pid(int images, pid_t init)
{
	static char stack[1 << 16] __attribute__((aligned(16)));
	int own = open("/proc/self/ns/pid", O_RDONLY), guests, child = -1;
	char path[32];

	snprintf(path, sizeof(path), "/proc/%d/ns/pid", init);
	if (!setns(guests = open(path, O_RDONLY), CLONE_NEWPID)) {
		child = clone(take_pid, stack + sizeof(stack), CLONE_VM | CLONE_VFORK, NULL);
		if (setns(own, CLONE_NEWPID) || (child > 0 && waitpid(child, NULL, __WALL) != child))
			child = -1;
	}
	close(guests);
	close(own);
	return child < 0 ? -1 : aenv_append(images, IMAGE, &aenv_next_pid, sizeof(aenv_next_pid));
}

int aenv_load_next_pid(int images)
{
	pid_t *saved;
	ssize_t size = aenv_load(images, IMAGE, (void **)&saved);

	aenv_next_pid = size == sizeof(*saved) ? *saved : 0;
	return size < 0 ? -1 : 0;
}
