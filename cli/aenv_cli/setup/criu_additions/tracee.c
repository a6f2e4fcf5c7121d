/* A thread of the guest, seen from the host. */
#include <fcntl.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/uio.h>
#include <time.h>
#include <unistd.h>

#include "aenv.h"

#define CODE_SEGMENT_32 0x23

int64_t aenv_now(void)
{
	struct timespec now;

	clock_gettime(CLOCK_MONOTONIC, &now);
	return now.tv_sec * AENV_SECOND + now.tv_nsec;
}

bool aenv_read_proc(pid_t tid, const char *name, char *text, size_t size)
{
	char path[96];
	ssize_t length;
	int fd;

	snprintf(path, sizeof(path), "/proc/%d/task/%d/%s", tid, tid, name);
	if ((fd = open(path, O_RDONLY)) < 0)
		return false;
	length = read(fd, text, size - 1);
	close(fd);
	text[length > 0 ? length : 0] = 0;
	return length > 0;
}

/* The value on the last line "name: value", since the thread's own name comes first and may hold anything. */
const char *aenv_field(const char *text, const char *name)
{
	const char *value = "";

	for (const char *line = strchr(text, '\n'); line; line = strchr(line, '\n'))
		if (!strncmp(++line, name, strlen(name)))
			value = line + strlen(name) + strspn(line + strlen(name), " \t:");
	return value;
}

pid_t aenv_guest_id(pid_t tid)
{
	static char status[1 << 20]; /* it lists up to 65,536 groups */
	char *next;
	pid_t id = 0;

	if (aenv_read_proc(tid, "status", status, sizeof(status)))
		for (next = (char *)aenv_field(status, "NSpid"); *next && *next != '\n';)
			id = strtol(next, &next, 10);
	return id;
}

bool aenv_is_32_bit(const struct user_regs_struct *regs)
{
	return regs->cs == CODE_SEGMENT_32;
}

unsigned long long *aenv_argument(struct user_regs_struct *r, int index)
{
	unsigned long long *native[] = { &r->rdi, &r->rsi, &r->rdx, &r->r10, &r->r8, &r->r9 };
	unsigned long long *narrow[] = { &r->rbx, &r->rcx, &r->rdx, &r->rsi, &r->rdi, &r->rbp };

	return (aenv_is_32_bit(r) ? narrow : native)[index];
}

bool aenv_peek(pid_t tid, uint64_t address, void *data, size_t size)
{
	struct iovec ours = { data, size }, theirs = { (void *)address, size };

	return process_vm_readv(tid, &ours, 1, &theirs, 1, 0) == (ssize_t)size;
}

/* Through /proc, which also grows a stack and writes to code. */
bool aenv_poke(pid_t tid, uint64_t address, const void *data, size_t size)
{
	char path[32];
	bool written;
	int fd;

	snprintf(path, sizeof(path), "/proc/%d/mem", tid);
	if ((fd = open(path, O_WRONLY)) < 0)
		return false;
	written = pwrite(fd, data, size, address) == (ssize_t)size;
	close(fd);
	return written;
}
