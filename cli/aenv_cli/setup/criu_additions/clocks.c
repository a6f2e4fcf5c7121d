/*
 * When a sleeping thread's timeout ends, and how far a restored guest's clocks are behind.
 *
 * The kernel tells nobody how much is left of a call such as poll(). Starting it again in full would let
 * frequent captures put it off for ever. But /proc/timer_list has every sleeper's exact deadline, with no
 * name, and the scheduler knows roughly when each thread last ran. The second picks among the first.
 */
#include <errno.h>
#include <sched.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <time.h>
#include <unistd.h>

#include "aenv.h"

#define MILLISECOND 1000000LL
#define STAT_FIELDS_BEFORE_CPU 37

static int64_t *deadlines, listed_at;
static size_t deadline_count;

static void list_deadlines(void)
{
	char line[256];
	bool is_sleeper = false;
	long long deadline;
	int64_t *grown;
	FILE *list;

	listed_at = aenv_now();
	if (!(list = fopen("/proc/timer_list", "r")))
		return;
	while (fgets(line, sizeof(line), list)) {
		if (is_sleeper && sscanf(line, " # expires at %lld", &deadline) == 1 &&
		    (grown = reallocarray(deadlines, deadline_count + 1, sizeof(*grown))))
			(deadlines = grown)[deadline_count++] = deadline;
		is_sleeper = strstr(line, "hrtimer_wakeup");
	}
	fclose(list);
}

/* `last_ran` is by the clock of that thread's CPU, which leaves out interrupts and stolen time. */
static bool read_schedule(pid_t tid, int64_t *last_ran, long *switches)
{
	char text[8192], *fraction;

	if (!aenv_read_proc(tid, "sched", text, sizeof(text)))
		return false;
	*last_ran = strtoll(aenv_field(text, "se.exec_start"), &fraction, 10) * MILLISECOND;
	*last_ran += *fraction == '.' ? strtol(fraction + 1, NULL, 10) : 0;
	*switches = strtol(aenv_field(text, "nr_voluntary_switches"), NULL, 10);
	return *last_ran > 0;
}

/* What to add to a CPU's clock to get the monotonic one. The only way to read it is to run there. */
static bool offset_of(unsigned cpu, int64_t *offset)
{
	static int64_t offsets[CPU_SETSIZE];
	static cpu_set_t known;
	cpu_set_t own, there;
	struct timespec used;
	long switches;

	if (cpu >= CPU_SETSIZE)
		return false;
	CPU_ZERO(&there);
	CPU_SET(cpu, &there);
	if (!CPU_ISSET(cpu, &known) && !sched_getaffinity(0, sizeof(own), &own) &&
	    !sched_setaffinity(0, sizeof(there), &there)) {
		clock_gettime(CLOCK_THREAD_CPUTIME_ID, &used); /* brings our own figure up to date */
		if (read_schedule(gettid(), &offsets[cpu], &switches)) {
			offsets[cpu] = aenv_now() - offsets[cpu];
			CPU_SET(cpu, &known);
		}
		sched_setaffinity(0, sizeof(own), &own);
	}
	*offset = offsets[cpu];
	return CPU_ISSET(cpu, &known);
}

/* Call it last before the thread is stopped, which wakes it and cancels its timer. */
bool aenv_observe_sleep(pid_t tid, struct aenv_sleep *sleep)
{
	char stat[2048], *field;
	int64_t offset;

	if (!listed_at)
		list_deadlines();
	if (!aenv_read_proc(tid, "stat", stat, sizeof(stat)))
		return false;
	field = strrchr(stat, ')');
	for (int skipped = 0; field && skipped < STAT_FIELDS_BEFORE_CPU; skipped++)
		field = strchr(field + 1, ' ');
	if (!field || !offset_of(atoi(field), &offset) || !read_schedule(tid, &sleep->began, &sleep->switches))
		return false;
	sleep->began += offset;
	return sleep->began < listed_at;
}

/* Never before the true deadline. If that cannot be found, the whole timeout is counted from now. */
int64_t aenv_deadline(pid_t tid, const struct aenv_sleep *sleep, int64_t timeout)
{
	int64_t now = aenv_now(), found = 0, last_ran, slept, earliest, latest;
	long switches;

	/* The stop is one switch. After more, this is no longer the sleep that was observed. */
	if (!sleep || !read_schedule(tid, &last_ran, &switches) || switches != sleep->switches + 1)
		return now + timeout;
	/* A CPU's clock may lose much against the monotonic one, and gains only by drift. */
	slept = now - sleep->began;
	earliest = sleep->began + timeout - slept / 4 - 20 * MILLISECOND;
	latest = sleep->began + timeout + slept / 1000 + MILLISECOND;
	for (size_t i = 0; i < deadline_count; i++)
		if (deadlines[i] >= earliest && deadlines[i] <= latest && deadlines[i] > found)
			found = deadlines[i];
	return found ? found : now + timeout;
}

/* The nanoseconds that a restore adds to the guest's clocks, and takes off each of its timers. */
int64_t aenv_lag;

/* This file and the next are in CRIU's working folder. */
int aenv_load_lag(void)
{
	FILE *file = fopen("lag", "r");
	long long lag = 0;
	int read;

	if (!file)
		return errno == ENOENT ? 0 : -1;
	read = fscanf(file, "%lld", &lag);
	fclose(file);
	aenv_lag = lag;
	return read == 1 ? 0 : -1;
}

/* A timer that is armed stays so: one that is overdue fires at once. */
void aenv_catch_up(long *seconds, long *fraction, long per_second)
{
	if (!*seconds && !*fraction)
		return;
	*seconds -= aenv_lag / AENV_SECOND;
	*fraction -= aenv_lag % AENV_SECOND / (AENV_SECOND / per_second);
	if (*fraction < 0) {
		*fraction += per_second;
		--*seconds;
	}
	if (*seconds < 0 || (!*seconds && !*fraction)) {
		*seconds = 0;
		*fraction = 1;
	}
}

/* Timers such as alarm() show nowhere in /proc, so only a dump can tell the node when one is due. */
static double first_signal_timer;

void aenv_note_signal_timer(int64_t seconds, int64_t nanoseconds)
{
	double due = seconds + (aenv_now() + nanoseconds) / 1e9;

	if ((seconds || nanoseconds) && (!first_signal_timer || due < first_signal_timer))
		first_signal_timer = due;
}

/* In seconds of the host's monotonic clock, or 0. */
int aenv_save_signal_timer(void)
{
	FILE *file = fopen("signal-timer", "w");

	if (!file)
		return -1;
	fprintf(file, "%f\n", first_signal_timer);
	return fclose(file);
}
