/*
 * `changes MIB` holds that much memory, and a note of what each page should hold. For each number that it reads from
 * the pipe `ask`, it checks every page, makes that many changes, and writes its verdict to `told`. With -1 it changes
 * every page. The changes take in turn every way to alter a page that a tracker could miss.
 */
#define _GNU_SOURCE
#include <fcntl.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/uio.h>
#include <sys/wait.h>
#include <unistd.h>

#define PAGE 4096
#define RUN 4
#define FRESH (MAP_PRIVATE | MAP_ANONYMOUS)
#define ACCESS (PROT_READ | PROT_WRITE)

static char *memory;
static size_t pages;
/* In a file's pages, so that a change which is lost does not take its note along. */
static uint64_t *notes;

static void fill(char *page, uint64_t word)
{
	for (size_t i = 0; i < PAGE / 8; i++)
		((uint64_t *)page)[i] = word * (i + 1);
}

static int is_whole(void)
{
	static char expected[PAGE];

	for (size_t i = 0; i < pages; i++) {
		fill(expected, notes[i]);
		if (memcmp(expected, memory + i * PAGE, PAGE))
			return 0;
	}
	return 1;
}

static void change(int way, size_t first)
{
	static char data[RUN * PAGE];
	char *at = memory + first * PAGE, *other;
	struct iovec from = { data, sizeof(data) }, to = { at, sizeof(data) };
	size_t source = (first + pages / 2) % (pages - RUN);
	uint64_t word = random() | 1;
	int ends[2];

	for (int i = 0; i < RUN; i++)
		fill(data + i * PAGE, word);
	switch (way) {
	case 0:
		memcpy(at, data, sizeof(data));
		break;
	case 1: /* by the kernel */
		pipe(ends);
		write(ends[1], data, sizeof(data));
		read(ends[0], at, sizeof(data));
		close(ends[0]);
		close(ends[1]);
		break;
	case 2:
		process_vm_writev(getpid(), &from, 1, &to, 1, 0);
		break;
	case 3:
		madvise(at, sizeof(data), MADV_DONTNEED);
		word = 0;
		break;
	case 4:
		mmap(at, sizeof(data), ACCESS, FRESH | MAP_FIXED, -1, 0);
		word = 0;
		break;
	case 5:
		other = mmap(NULL, sizeof(data), ACCESS, FRESH, -1, 0);
		memcpy(other, data, sizeof(data));
		mremap(other, sizeof(data), sizeof(data), MREMAP_MAYMOVE | MREMAP_FIXED, at);
		break;
	case 6: /* a page that has not changed moves to where another was */
		other = memory + source * PAGE;
		mremap(other, PAGE, PAGE, MREMAP_MAYMOVE | MREMAP_FIXED, at);
		mmap(other, PAGE, ACCESS, FRESH | MAP_FIXED, -1, 0);
		notes[first] = notes[source];
		notes[source] = 0;
		return;
	case 7:
		mprotect(at, sizeof(data), PROT_READ);
		mprotect(at, sizeof(data), ACCESS);
		memcpy(at, data, sizeof(data));
		break;
	case 8: /* while a child shares the page */
		if (!fork())
			_exit(0);
		memcpy(at, data, sizeof(data));
		wait(NULL);
		break;
	case 9:
		madvise(at, sizeof(data), MADV_FREE);
		memcpy(at, data, sizeof(data));
	}
	for (int i = 0; i < RUN; i++)
		notes[first + i] = word;
}

int main(int count, char **arguments)
{
	int file = open("notes", O_RDWR | O_CREAT, 0600), changes = -1, whole;
	FILE *pipe;

	pages = atol(arguments[count - 1]) * 256;
	ftruncate(file, pages * sizeof(*notes));
	notes = mmap(NULL, pages * sizeof(*notes), ACCESS, MAP_SHARED, file, 0);
	memory = mmap(NULL, pages * PAGE, ACCESS, FRESH, -1, 0);
	for (size_t i = 0; i < pages; i++)
		fill(memory + i * PAGE, notes[i] = random() | 1);
	while ((pipe = fopen("ask", "r")) && fscanf(pipe, "%d", &changes) == 1) {
		fclose(pipe);
		whole = is_whole();
		for (size_t i = 0; changes < 0 && i < pages; i += RUN)
			change(0, i);
		for (int i = 0; i < changes; i++)
			change(i < 100 ? i % 10 : 0, random() % (pages - RUN));
		pipe = fopen("told", "w");
		fputs(whole ? "whole" : "spoilt", pipe);
		fclose(pipe);
	}
	return 1;
}
