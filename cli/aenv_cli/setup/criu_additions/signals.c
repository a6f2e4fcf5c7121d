/*
 * Timers that fire while a process is being dumped.
 *
 * CRIU reads a process's pending signals, copies its memory, and then reads its timers. A timer that fires in
 * between is in neither list, so the restored program would wait for its alarm for ever. No call reads both at
 * one moment. So the signals are read once more after the timers, and a timer's new signal is added, unless the
 * timer was saved with that very expiry still to come.
 */
#include <signal.h>
#include <stdlib.h>
#include <sys/ptrace.h>

#include "images/core.pb-c.h"
#include "pstree.h"

#include "aenv.h"

#define MICROSECOND 1000

static int64_t timers_read_at;

void aenv_before_timers(void)
{
	timers_read_at = aenv_now();
}

/* The time left that was saved for the signal's timer, in nanoseconds, or -1 if no timer sent the signal. */
static double time_left(const siginfo_t *signal, const TaskTimersEntry *timers)
{
	const ItimerEntry *timer = signal->si_signo == SIGALRM	 ? timers->real :
				   signal->si_signo == SIGVTALRM ? timers->virt :
				   signal->si_signo == SIGPROF	 ? timers->prof :
								   NULL;

	if (signal->si_code == SI_KERNEL && timer)
		return (double)timer->vsec * AENV_SECOND + timer->vusec * MICROSECOND;
	for (size_t i = 0; signal->si_code == SI_TIMER && i < timers->n_posix; i++)
		if (timers->posix[i]->it_id == (uint32_t)signal->si_timerid)
			return (double)timers->posix[i]->vsec * AENV_SECOND + timers->posix[i]->vnsec;
	return -1;
}

static int append(SignalQueueEntry *queue, const siginfo_t *signal)
{
	struct {
		SiginfoEntry entry;
		siginfo_t signal;
	} *added = malloc(sizeof(*added));

	queue->signals = reallocarray(queue->signals, queue->n_signals + 1, sizeof(*queue->signals));
	if (!added || !queue->signals)
		return -1;
	siginfo_entry__init(&added->entry);
	added->signal = *signal;
	added->entry.siginfo = (ProtobufCBinaryData){ sizeof(*signal), (uint8_t *)&added->signal };
	queue->signals[queue->n_signals++] = &added->entry;
	return 0;
}

/* A stopped process takes no signal, so the kernel's queue begins with those that were saved. */
static int add_late(pid_t tid, unsigned flags, SignalQueueEntry *queue, const TaskTimersEntry *timers)
{
	struct __ptrace_peeksiginfo_args next = { .flags = flags, .nr = 1 };
	size_t saved = queue->n_signals;
	siginfo_t signal;
	long count;

	for (; (count = ptrace(PTRACE_PEEKSIGINFO, tid, &next, &signal)) > 0; next.off++) {
		double left = time_left(&signal, timers);

		if (left < 0)
			continue;
		/* The process has not seen it yet, so it must not hibernate. */
		aenv_note_signal_timer(0, 1);
		if (next.off >= saved && (!left || left > aenv_now() - timers_read_at) && append(queue, &signal))
			return -1;
	}
	return count;
}

/* Every thread must be ptrace-stopped, and no core written yet. */
int aenv_add_late_signals(struct pstree_item *process)
{
	TaskCoreEntry *shared = process->core[0]->tc;

	for (int i = 0; i < process->nr_threads; i++)
		if (add_late(process->threads[i].real, 0, process->core[i]->thread_core->signals_p, shared->timers))
			return -1;
	return add_late(process->pid->real, PTRACE_PEEKSIGINFO_SHARED, shared->signals_s, shared->timers);
}
