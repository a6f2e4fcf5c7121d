/*
 * `hold THREADS` stops each thread that the file lists, prints a line, and lets them go when its input ends.
 *
 * The cgroup freezer interrupts waiting calls as any stop does. So the nodelet freezes a guest while this holds
 * it, with every call set to carry on. A thread that has a tracer already is left to the freezer.
 */
#include <search.h>
#include <stdio.h>
#include <stdlib.h>
#include <sys/ptrace.h>
#include <sys/wait.h>
#include <unistd.h>

#include "aenv.h"

/* For one thread. One that waits for its disk, or for a child of vfork(), does not stop. */
#define PATIENCE (AENV_SECOND / 5)
#define MAX_ROUNDS 20

static int compare(const void *one, const void *other)
{
	return (long)one - (long)other;
}

static void stop(pid_t tid)
{
	int64_t give_up = aenv_now() + PATIENCE;
	int status;

	aenv_before_stop(tid);
	if (ptrace(PTRACE_SEIZE, tid, NULL, PTRACE_O_TRACESYSGOOD) || ptrace(PTRACE_INTERRUPT, tid, NULL, NULL))
		return;
	while (aenv_now() < give_up) {
		pid_t changed = waitpid(tid, &status, __WALL | WNOHANG);

		if (!changed)
			usleep(50);
		else if (changed < 0 || !WIFSTOPPED(status))
			return;
		else if (status >> 16 == PTRACE_EVENT_STOP)
			return aenv_after_stop(tid);
		else
			ptrace(PTRACE_CONT, tid, NULL, WSTOPSIG(status)); /* a signal came first */
	}
}

int main(int count, char **arguments)
{
	void *seen = NULL;
	bool found = true;
	long tid;

	for (int round = 0; found && round < MAX_ROUNDS; round++) {
		FILE *threads = count == 2 ? fopen(arguments[1], "r") : NULL;

		if (!threads) {
			perror("cannot list the threads");
			return 1;
		}
		for (found = false; fscanf(threads, "%ld", &tid) == 1;)
			if (!tfind((void *)tid, &seen, compare)) {
				tsearch((void *)tid, &seen, compare);
				stop(tid);
				found = true;
			}
		fclose(threads);
	}
	aenv_resume_waits();
	puts("held");
	fflush(stdout);
	getchar();
	return 0;
}
