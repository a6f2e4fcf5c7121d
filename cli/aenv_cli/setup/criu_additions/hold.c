/*
 * Holds a guest's threads while the nodelet freezes or thaws its cgroup, which it does between the line that this
 * prints and the end of its input.
 *
 * `hold FOLDER THREADS` is for a freeze. The freezer interrupts waiting calls as any stop does, so each thread that
 * the file lists is stopped first, with its call set to carry on. One that has a tracer already is left to the freezer.
 *
 * `hold FOLDER` is for the thaw. It takes the time that has passed off the timeouts which the freeze noted in FOLDER.
 */
#include <search.h>
#include <signal.h>
#include <stdio.h>
#include <stdlib.h>
#include <sys/ptrace.h>
#include <sys/wait.h>
#include <unistd.h>

#include "aenv.h"

/* For one thread. One that waits for its disk, or for a child of vfork(), does not stop. */
#define PATIENCE (AENV_SECOND / 5)
#define MAX_ROUNDS 20

static sigset_t stops;

static int compare(const void *one, const void *other)
{
	return (long)one - (long)other;
}

static bool interrupt(pid_t tid)
{
	return !ptrace(PTRACE_SEIZE, tid, NULL, PTRACE_O_TRACESYSGOOD) && !ptrace(PTRACE_INTERRUPT, tid, NULL, NULL);
}

static void await_stop(pid_t tid)
{
	int64_t give_up = aenv_now() + PATIENCE, left;
	int status;

	while ((left = give_up - aenv_now()) > 0) {
		pid_t changed = waitpid(tid, &status, __WALL | WNOHANG);

		if (!changed)
			sigtimedwait(&stops, NULL, &(struct timespec){ .tv_nsec = left });
		else if (changed < 0 || !WIFSTOPPED(status))
			return;
		else if (status >> 16 == PTRACE_EVENT_STOP)
			return aenv_after_stop(tid);
		else
			ptrace(PTRACE_CONT, tid, NULL, WSTOPSIG(status)); /* a signal came first */
	}
}

static void await_the_nodelet(void)
{
	puts("held");
	fflush(stdout);
	getchar();
}

static int freeze(const char *list)
{
	void *seen = NULL;
	bool found = true;
	long tid;

	for (int round = 0; found && round < MAX_ROUNDS; round++) {
		FILE *threads = fopen(list, "r");

		if (!threads) {
			aenv_resume_waits();
			return -1;
		}
		for (found = false; fscanf(threads, "%ld", &tid) == 1;)
			if (!tfind((void *)tid, &seen, compare)) {
				tsearch((void *)tid, &seen, compare);
				aenv_before_stop(tid);
				if (interrupt(tid))
					await_stop(tid);
				found = true;
			}
		fclose(threads);
	}
	aenv_resume_waits();
	if (aenv_save_frozen_waits())
		return -1;
	await_the_nodelet();
	return 0;
}

static int thaw(void)
{
	pid_t tid;

	for (size_t i = 0; (tid = aenv_frozen_thread(i)); i++)
		interrupt(tid);
	await_the_nodelet();
	for (size_t i = 0; (tid = aenv_frozen_thread(i)); i++)
		await_stop(tid);
	aenv_resume_waits();
	return 0;
}

int main(int count, char **arguments)
{
	sigemptyset(&stops);
	sigaddset(&stops, SIGCHLD);
	sigprocmask(SIG_BLOCK, &stops, NULL);
	if (count < 2 || chdir(arguments[1]) || (count > 2 ? freeze(arguments[2]) : thaw())) {
		perror("cannot hold its threads");
		return 1;
	}
	return 0;
}
