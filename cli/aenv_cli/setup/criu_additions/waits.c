/*
 * Calls that were waiting when their thread was stopped.
 *
 * Left alone, many would fail with EINTR: epoll_wait() does after any stop, and poll() or nanosleep() need a
 * record in the kernel that a dump destroys. So each is noted at the stop. Just before the thread runs again,
 * in the dumped guest or in a restored one, its registers are set to those of a call that the kernel is about
 * to start again, with what is left of its timeout. The kernel then does the rest as it always does: if a
 * signal's handler is due by then, the call returns EINTR after all.
 *
 * The shorter timeout stays in the call's argument register, which no C library reads again.
 *
 * A frozen guest's timeouts run on, as its clocks do, but the registers can only hold what was left of them at the
 * freeze. So their deadlines are kept in a file of the working folder, for the thaw or a dump to go by.
 */
#include <errno.h>
#include <fcntl.h>
#include <linux/futex.h>
#include <stdio.h>
#include <stdlib.h>
#include <sys/ptrace.h>
#include <time.h>
#include <unistd.h>

#include "aenv.h"

#define IMAGE "aenv-waits"
#define FROZEN "frozen-waits"
/* A longer timeout is as good as none, and needs no arithmetic. */
#define MAX_SECONDS (1LL << 32)

enum form {
	MILLISECONDS,
	/* A pointer to a timespec. For a sleep, the next argument may ask for what is left. */
	TIMESPEC,
	SLEEP,
	CLOCK_SLEEP,
	FUTEX,
	/* A pointer to what the kernel has overwritten with the time left. */
	TIMESPEC_LEFT,
	TIMEVAL_LEFT,
};

/* A 32-bit program has calls for 32-bit times, and since Linux 5.1 for 64-bit ones. */
enum abi { NATIVE, TIME32, TIME64, ABIS };
enum { POLL, NANOSLEEP, CLOCK_NANOSLEEP, FUTEX_CALL };

static const struct call {
	int numbers[ABIS];
	int argument;
	enum form form;
} calls[] = {
	[POLL] = { { 7, 168, -1 }, 2, MILLISECONDS },
	[NANOSLEEP] = { { 35, 162, -1 }, 0, SLEEP },
	[CLOCK_NANOSLEEP] = { { 230, 267, 407 }, 2, CLOCK_SLEEP },
	[FUTEX_CALL] = { { 202, 240, 422 }, 3, FUTEX },
	{ { 232, 256, -1 }, 3, MILLISECONDS },	 /* epoll_wait */
	{ { 281, 319, -1 }, 3, MILLISECONDS },	 /* epoll_pwait */
	{ { 441, -1, 441 }, 3, TIMESPEC },	 /* epoll_pwait2 */
	{ { 128, 177, 421 }, 2, TIMESPEC },	 /* rt_sigtimedwait */
	{ { 220, -1, 420 }, 3, TIMESPEC },	 /* semtimedop */
	{ { 208, 247, -1 }, 4, TIMESPEC },	 /* io_getevents */
	{ { 333, 385, 416 }, 4, TIMESPEC },	 /* io_pgetevents */
	{ { 23, 142, -1 }, 4, TIMEVAL_LEFT },	 /* select */
	{ { 270, 308, 413 }, 4, TIMESPEC_LEFT }, /* pselect6 */
	{ { 271, 309, 414 }, 2, TIMESPEC_LEFT }, /* ppoll */
};
static const int RESTART_SYSCALL[] = { 219, 0 }, CLOSE[] = { 3, 6 };

/* The image is an array of these. Captures are kept for good, so the layout never changes. */
struct wait {
	/* The host's id of the thread; in the image, the guest's. */
	int32_t tid;
	int32_t number;
	int32_t restart_code;
	/* Which argument is the timeout, or -1. */
	int32_t argument;
	uint64_t ip, sp;
	/* By the host's monotonic clock; in the image, from the moment of the dump. */
	int64_t deadline;
	/* Where the timeout is written, as two numbers of `width` bytes. 0 if it is in the register. */
	uint64_t address;
	int32_t width, per_second;
};

static struct wait *waits;
static size_t wait_count;
static pid_t observed;
static struct aenv_sleep observation;

static const struct call *find_call(int number, bool narrow, int *width)
{
	for (const struct call *call = calls; call < calls + sizeof(calls) / sizeof(*calls); call++)
		for (enum abi abi = narrow ? TIME32 : NATIVE; abi < (narrow ? ABIS : TIME32); abi++)
			if (call->numbers[abi] == number) {
				*width = abi == TIME32 ? 4 : 8;
				return call;
			}
	return NULL;
}

/* In nanoseconds, or -1 if no time is there. */
static int64_t read_time(pid_t tid, uint64_t address, int width, int per_second)
{
	int64_t seconds = 0, fraction = 0;

	if (!aenv_peek(tid, address, &seconds, width) || !aenv_peek(tid, address + width, &fraction, 4))
		return -1;
	if (seconds < 0 || fraction >= per_second)
		return -1;
	return seconds > MAX_SECONDS ? INT64_MAX : seconds * AENV_SECOND + fraction * (AENV_SECOND / per_second);
}

/*
 * After an earlier stop, such as Ctrl-Z and `bg`, a thread waits in restart_syscall(), and only the kernel
 * knows for which call. There are four, and their arguments are still there to tell them apart.
 */
static int restarted_call(pid_t tid, struct user_regs_struct *regs)
{
	enum abi abi = aenv_is_32_bit(regs) ? TIME32 : NATIVE;
	int width = abi == TIME32 ? 4 : 8, call = POLL;
	uint64_t first = *aenv_argument(regs, 0), second = *aenv_argument(regs, 1);
	uint32_t operation = second & FUTEX_CMD_MASK;

	if (first <= CLOCK_TAI && !second && read_time(tid, *aenv_argument(regs, 2), width, AENV_SECOND) >= 0)
		call = CLOCK_NANOSLEEP;
	else if (first && read_time(tid, *aenv_argument(regs, 3), width, AENV_SECOND) >= 0 && second <= UINT32_MAX &&
		 (operation == FUTEX_WAIT ||
		  (operation == FUTEX_WAIT_BITSET && (uint32_t)*aenv_argument(regs, 5) == FUTEX_BITSET_MATCH_ANY)))
		call = FUTEX_CALL;
	else if ((!second || second > 1 << 20) && read_time(tid, first, width, AENV_SECOND) >= 0)
		call = NANOSLEEP;
	return calls[call].numbers[abi];
}

static bool is_relative(const struct call *call, struct user_regs_struct *regs)
{
	int first = *aenv_argument(regs, 0), second = *aenv_argument(regs, 1);

	if (call->form == CLOCK_SLEEP)
		return !(second & TIMER_ABSTIME) && first >= 0 && first != CLOCK_PROCESS_CPUTIME_ID;
	return call->form != FUTEX || (second & FUTEX_CMD_MASK) == FUTEX_WAIT;
}

static void note_timeout(struct wait *wait, struct user_regs_struct *regs)
{
	const struct call *call = find_call(wait->number, aenv_is_32_bit(regs), &wait->width);
	uint64_t given, left = 0;
	int64_t timeout;

	if (!call || !is_relative(call, regs))
		return;
	given = *aenv_argument(regs, call->argument);
	wait->per_second = call->form == TIMEVAL_LEFT ? 1000000 : AENV_SECOND;
	if (call->form == SLEEP || call->form == CLOCK_SLEEP)
		left = *aenv_argument(regs, call->argument + 1);
	else if (call->form == TIMESPEC_LEFT || call->form == TIMEVAL_LEFT)
		left = given;

	if (call->form == MILLISECONDS) {
		timeout = (int)given * (AENV_SECOND / 1000);
	} else {
		timeout = read_time(wait->tid, left ? left : given, wait->width, wait->per_second);
		/* The program's own timeout may be constant, or used again. */
		wait->address = left ? left : (regs->rsp - AENV_RED_ZONE - 16) & ~7ULL;
	}
	if (timeout < 0 || timeout == INT64_MAX)
		return;
	wait->argument = call->argument;
	wait->deadline = aenv_deadline(wait->tid, !left && observed == wait->tid ? &observation : NULL, timeout);
}

/* One of the waits that had a timeout when the guest was frozen, or NULL after the last. */
static const struct wait *frozen_wait(size_t index)
{
	static struct wait *frozen;
	static ssize_t size = -1;

	if (size < 0 && (size = aenv_load(AT_FDCWD, FROZEN, (void **)&frozen)) < 0)
		size = 0;
	return index < size / sizeof(*frozen) ? frozen + index : NULL;
}

static void keep_frozen_deadline(struct wait *wait)
{
	const struct wait *frozen;

	for (size_t i = 0; wait->argument >= 0 && (frozen = frozen_wait(i)); i++)
		if (frozen->tid == wait->tid && frozen->ip == wait->ip && frozen->sp == wait->sp)
			wait->deadline = frozen->deadline;
}

static bool may_have_timeout(int number, bool narrow, const unsigned long long *arguments)
{
	int width;
	const struct call *call = find_call(number, narrow, &width);

	return call && (call->form == MILLISECONDS ? (int)arguments[call->argument] >= 0 : arguments[call->argument] != 0);
}

void aenv_before_stop(pid_t tid)
{
	unsigned long long a[5];
	char text[256];
	int number;

	observed = 0;
	if (!frozen_wait(0) && aenv_read_proc(tid, "syscall", text, sizeof(text)) &&
	    sscanf(text, "%d %llx %llx %llx %llx %llx", &number, a, a + 1, a + 2, a + 3, a + 4) == 6 && number > 0 &&
	    (may_have_timeout(number, false, a) || may_have_timeout(number, true, a)) &&
	    aenv_observe_sleep(tid, &observation))
		observed = tid;
}

void aenv_after_stop(pid_t tid)
{
	struct wait wait = { .tid = tid, .argument = -1 }, *grown;
	struct user_regs_struct regs;
	int64_t error;

	if (ptrace(PTRACE_GETREGS, tid, NULL, &regs) || (wait.number = regs.orig_rax) < 0)
		return;
	if (aenv_continue_transfer(tid, &regs)) {
		ptrace(PTRACE_SETREGS, tid, NULL, &regs);
		wait.number = regs.orig_rax;
	}
	error = aenv_is_32_bit(&regs) ? -(int64_t)(int)regs.rax : -(int64_t)regs.rax;
	if (error == AENV_RESTART_BLOCK || (error == EINTR && wait.number != CLOSE[aenv_is_32_bit(&regs)]))
		wait.restart_code = AENV_RESTART_UNLESS_HANDLED;
	else if (error >= AENV_RESTART_SYS && error <= AENV_RESTART_UNLESS_HANDLED)
		wait.restart_code = error;
	else
		return;
	if (wait.number == RESTART_SYSCALL[aenv_is_32_bit(&regs)])
		wait.number = restarted_call(tid, &regs);
	wait.ip = regs.rip;
	wait.sp = regs.rsp;
	note_timeout(&wait, &regs);
	keep_frozen_deadline(&wait);
	if ((grown = reallocarray(waits, wait_count + 1, sizeof(wait))))
		(waits = grown)[wait_count++] = wait;
}

static void resume(pid_t tid, const struct wait *wait, int64_t left)
{
	struct user_regs_struct regs;

	/* CRIU may have stepped it back to the instruction. Anywhere else, it has left the call. */
	if (ptrace(PTRACE_GETREGS, tid, NULL, &regs) || regs.rsp != wait->sp ||
	    (regs.rip != wait->ip && regs.rip != wait->ip - AENV_SYSCALL_BYTES))
		return;
	regs.rip = wait->ip;
	regs.orig_rax = wait->number;
	regs.rax = -wait->restart_code;
	if (wait->argument >= 0) {
		int per_second = wait->address ? wait->per_second : 1000;
		int64_t unit = AENV_SECOND / per_second, units = left > 0 ? (left + unit - 1) / unit : 0;
		int64_t seconds = units / per_second, fraction = units % per_second;

		if (!wait->address)
			*aenv_argument(&regs, wait->argument) = units < INT32_MAX ? units : INT32_MAX;
		else if (aenv_poke(tid, wait->address, &seconds, wait->width) &&
			 aenv_poke(tid, wait->address + wait->width, &fraction, wait->width))
			*aenv_argument(&regs, wait->argument) = wait->address;
	}
	ptrace(PTRACE_SETREGS, tid, NULL, &regs);
}

void aenv_resume_waits(void)
{
	for (size_t i = 0; i < wait_count; i++)
		resume(waits[i].tid, &waits[i], waits[i].deadline - aenv_now());
}

int aenv_save_frozen_waits(void)
{
	for (size_t i = 0; i < wait_count; i++)
		if (waits[i].argument >= 0 && aenv_append(AT_FDCWD, FROZEN, waits + i, sizeof(*waits)))
			return -1;
	return 0;
}

/* 0 after the last. */
pid_t aenv_frozen_thread(size_t index)
{
	return frozen_wait(index) ? frozen_wait(index)->tid : 0;
}

int aenv_save_waits(int images)
{
	struct wait *saved = calloc(wait_count + 1, sizeof(*saved));
	int64_t now = aenv_now();

	for (size_t i = 0; saved && i < wait_count; i++) {
		saved[i] = waits[i];
		saved[i].tid = aenv_guest_id(waits[i].tid);
		saved[i].deadline -= now;
	}
	return saved ? aenv_append(images, IMAGE, saved, wait_count * sizeof(*saved)) : -1;
}

int aenv_load_waits(int images)
{
	ssize_t size = aenv_load(images, IMAGE, (void **)&waits);

	wait_count = size > 0 ? size / sizeof(*waits) : 0;
	return size < 0 ? -1 : 0;
}

void aenv_resume_restored_wait(pid_t tid)
{
	pid_t id = aenv_guest_id(tid);

	for (size_t i = 0; i < wait_count; i++)
		if (waits[i].tid == id)
			resume(tid, &waits[i], waits[i].deadline - aenv_lag);
}
