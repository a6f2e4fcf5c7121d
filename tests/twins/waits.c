/*
 * `waits MILLISECONDS [NAME...]` waits that long in each kind of blocking call, all at once, and prints for each
 * what it returned and whether that was early. A call with no timeout is ended from outside when the time is up.
 */
#define _GNU_SOURCE
#include <errno.h>
#include <fcntl.h>
#include <linux/aio_abi.h>
#include <linux/futex.h>
#include <netinet/in.h>
#include <poll.h>
#include <pthread.h>
#include <semaphore.h>
#include <signal.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/epoll.h>
#include <sys/eventfd.h>
#include <sys/file.h>
#include <sys/inotify.h>
#include <sys/mman.h>
#include <sys/msg.h>
#include <sys/random.h>
#include <sys/sem.h>
#include <sys/signalfd.h>
#include <sys/socket.h>
#include <sys/stat.h>
#include <sys/syscall.h>
#include <sys/time.h>
#include <sys/timerfd.h>
#include <sys/uio.h>
#include <sys/wait.h>
#include <termios.h>
#include <time.h>
#include <unistd.h>

#define BIG (1 << 20)
#define TIMERS 500

static int ms, ends[2], word;
static struct timespec span, began;
static struct timeval span_us;
static char big[BIG];
static sigset_t none, alarms;
static struct epoll_event event;

static struct timespec due(clockid_t clock)
{
	struct timespec time;

	clock_gettime(clock, &time);
	time.tv_sec += span.tv_sec + (time.tv_nsec + span.tv_nsec) / 1000000000;
	time.tv_nsec = (time.tv_nsec + span.tv_nsec) % 1000000000;
	return time;
}

static long elapsed_ms(void)
{
	struct timespec now;

	clock_gettime(CLOCK_MONOTONIC, &now);
	return (now.tv_sec - began.tv_sec) * 1000 + (now.tv_nsec - began.tv_nsec) / 1000000;
}

static void handle(int number) { word = number; }
static void set_alarm(void) { setitimer(ITIMER_REAL, &(struct itimerval){ .it_value = span_us }, NULL); }
static void block_alarm(void) { sigprocmask(SIG_BLOCK, &alarms, NULL); set_alarm(); }
/* A 32-bit C library would use socketcall(), with which a container makes no socket. */
static void sockets(void) { syscall(SYS_socketpair, AF_UNIX, SOCK_STREAM, 0, ends); }
static long pause_for_span(void) { struct timespec end = due(CLOCK_MONOTONIC); return clock_nanosleep(CLOCK_MONOTONIC, TIMER_ABSTIME, &end, NULL); }

/* Runs the statement in another process when the time is up. */
#define LATER(statement) ({ pid_t child = fork(); if (!child) { pause_for_span(); statement; _exit(0); } child; })

/* Takes `big` in slow sips, so that its writer is stopped part-way again and again. Fails on a wrong byte. */
static void sip(void)
{
	static char got[BIG];
	long count = 0, more;

	close(ends[1]);
	while (count < BIG && (more = read(ends[0], got + count, BIG - count < 65536 ? BIG - count : 65536)) > 0) {
		count += more;
		usleep(ms * 50);
	}
	_exit(count != BIG || memcmp(got, big, BIG));
}

static long delivered(long written)
{
	int status;

	close(ends[1]);
	wait(&status);
	return status ? -2 : written;
}

static long timer_descriptor(int flags)
{
	int fd = timerfd_create(CLOCK_MONOTONIC, 0);

	timerfd_settime(fd, flags, &(struct itimerspec){ .it_value = flags ? due(CLOCK_MONOTONIC) : span }, NULL);
	return read(fd, big, 8);
}

static long disarmed_timer(void)
{
	int fd = timerfd_create(CLOCK_MONOTONIC, 0);

	timerfd_settime(fd, TFD_TIMER_ABSTIME, &(struct itimerspec){ 0 }, NULL);
	return poll(&(struct pollfd){ fd, POLLIN, 0 }, 1, ms);
}

static long until_time_is_up(int fd)
{
	static char block[8 * BIG];
	long count;

	while ((count = fd < 0 ? getrandom(block, sizeof(block), 0) : read(fd, block, sizeof(block))) == sizeof(block))
		if (elapsed_ms() >= ms)
			break;
	return count;
}

/* Each alarm is set when the last has come, so a lost one hangs this. Some fall due while the ballast is saved. */
static long alarm_after_alarm(void)
{
	static volatile char ballast[32 * BIG];

	for (size_t i = 0; i < sizeof(ballast); i += 4096)
		ballast[i] = 1;
	sigprocmask(SIG_BLOCK, &alarms, NULL);
	while (elapsed_ms() < ms) {
		setitimer(ITIMER_REAL, &(struct itimerval){ .it_value.tv_usec = 1 + rand() % 100000 }, NULL);
		if (sigwaitinfo(&alarms, NULL) < 0)
			return -1;
	}
	return 0;
}

/* How many of a row of timers did not fire exactly once. Every other one signals the thread, not the process. */
static long row_of_timers(void)
{
	int fired[TIMERS] = { 0 }, wrong = 0;
	siginfo_t info;
	timer_t timer;

	sigaddset(&alarms, SIGRTMIN);
	sigprocmask(SIG_BLOCK, &alarms, NULL);
	for (int i = 0; i < TIMERS; i++) {
		struct sigevent how = { .sigev_value.sival_int = i, .sigev_signo = SIGRTMIN,
					.sigev_notify = i % 2 ? SIGEV_THREAD_ID : SIGEV_SIGNAL, ._sigev_un._tid = gettid() };
		long long after = ms * 1000000LL * (i + 1) / TIMERS;

		timer_create(CLOCK_MONOTONIC, &how, &timer);
		timer_settime(timer, 0, &(struct itimerspec){ .it_value = { after / 1000000000, after % 1000000000 } }, NULL);
	}
	for (int i = 0; i < TIMERS && sigwaitinfo(&alarms, &info) > 0; i++)
		fired[info.si_value.sival_int]++;
	for (int i = 0; i < TIMERS; i++)
		wrong += fired[i] != 1;
	return wrong;
}

static void *wait_in_thread(void *result) { *(long *)result = poll(NULL, 0, ms); return NULL; }

/* The second half of the wait is in restart_syscall(). */
static void stop_and_continue(void)
{
	pid_t parent = getpid();

	if (!fork()) {
		usleep(ms * 100);
		kill(parent, SIGSTOP);
		usleep(ms * 100);
		kill(parent, SIGCONT);
		_exit(0);
	}
}

/* `big`, in as many pieces as a call takes. */
static struct iovec *pieces(void)
{
	static struct iovec all[UIO_MAXIOV];

	for (int i = 0; i < UIO_MAXIOV; i++)
		all[i] = (struct iovec){ big + i * (BIG / UIO_MAXIOV), BIG / UIO_MAXIOV };
	return all;
}

#define CALLS \
	CALL(nanosleep, nanosleep(&span, NULL)) \
	CALL(nanosleep_left, nanosleep(&span, &(struct timespec){ 0 })) \
	CALL(nanosleep_same, nanosleep(&span, &span)) \
	CALL(nanosleep_raw, syscall(SYS_nanosleep, &span, NULL)) \
	CALL(nanosleep_absolute, pause_for_span()) \
	CALL(poll, poll(&(struct pollfd){ ends[0], POLLIN, 0 }, 1, ms)) \
	CALL(poll_for_ever, LATER(write(ends[1], "x", 1)); poll(&(struct pollfd){ ends[0], POLLIN, 0 }, 1, -1)) \
	CALL(ppoll, ppoll(NULL, 0, &span, &none)) \
	CALL(select, select(0, NULL, NULL, NULL, &span_us)) \
	CALL(pselect, pselect(0, NULL, NULL, NULL, &span, &none)) \
	CALL(epoll_wait, epoll_wait(epoll_create1(0), &event, 1, ms)) \
	CALL(epoll_pwait, epoll_pwait(epoll_create1(0), &event, 1, ms, &none)) \
	CALL(epoll_pwait2, epoll_pwait2(epoll_create1(0), &event, 1, &span, NULL)) \
	CALL(epoll_for_ever, int fd = epoll_create1(0); event.events = EPOLLIN; epoll_ctl(fd, EPOLL_CTL_ADD, ends[0], &event); \
	     LATER(write(ends[1], "x", 1)); epoll_wait(fd, &event, 1, -1)) \
	CALL(futex, syscall(SYS_futex, &word, FUTEX_WAIT_PRIVATE, 0, &span)) \
	CALL(sem_clockwait, sem_t it; sem_init(&it, 0, 0); struct timespec end = due(CLOCK_MONOTONIC); \
	     sem_clockwait(&it, CLOCK_MONOTONIC, &end)) \
	CALL(thread, pthread_t it; long result; pthread_create(&it, NULL, wait_in_thread, &result); pthread_join(it, NULL); result) \
	CALL(sigtimedwait, sigtimedwait(&alarms, NULL, &span)) \
	CALL(sigwaitinfo, block_alarm(); sigwaitinfo(&alarms, NULL)) \
	CALL(sigsuspend, block_alarm(); sigsuspend(&none)) \
	CALL(signalfd, block_alarm(); read(signalfd(-1, &alarms, 0), big, 128)) \
	CALL(pause, set_alarm(); pause()) \
	CALL(read_until_alarm, set_alarm(); read(ends[0], big, 1)) \
	CALL(posix_timer, timer_t it; timer_create(CLOCK_MONOTONIC, NULL, &it); \
	     timer_settime(it, 0, &(struct itimerspec){ .it_value = span }, NULL); pause()) \
	CALL(alarms, alarm_after_alarm()) \
	CALL(timerfd, timer_descriptor(0)) \
	CALL(timerfd_absolute, timer_descriptor(TFD_TIMER_ABSTIME)) \
	CALL(timerfd_disarmed, disarmed_timer()) \
	CALL(eventfd, int fd = eventfd(0, 0); LATER(eventfd_write(fd, 1)); read(fd, big, 8)) \
	CALL(read, LATER(write(ends[1], "x", 1)); read(ends[0], big, 9)) \
	CALL(waitpid, pid_t it = LATER(); waitpid(it, NULL, 0) == it) \
	CALL(flock, int held = open("flock", O_CREAT | O_RDWR, 0600); flock(held, LOCK_EX); LATER(); close(held); \
	     flock(open("flock", O_RDWR), LOCK_EX)) \
	CALL(open_fifo, mkfifo("fifo", 0600); LATER(open("fifo", O_WRONLY)); open("fifo", O_RDONLY) >= 0) \
	CALL(inotify, int fd = inotify_init(); mkdir("watched", 0700); inotify_add_watch(fd, "watched", IN_ATTRIB); \
	     LATER(chmod("watched", 0700)); read(fd, big, 99)) \
	CALL(terminal, int master = posix_openpt(O_RDWR); unlockpt(master); int fd = open(ptsname(master), O_RDWR | O_NOCTTY); \
	     write(master, "half ", 5); LATER(write(master, "a line\n", 7)); read(fd, big, 99)) \
	CALL(after_stop_poll, stop_and_continue(); poll(&(struct pollfd){ ends[0], POLLIN, 0 }, 1, ms)) \
	CALL(after_stop_sleep, stop_and_continue(); nanosleep(&span, &span)) \
	CALL(after_stop_futex, stop_and_continue(); syscall(SYS_futex, &word, FUTEX_WAIT_PRIVATE, 0, &span)) \
	WIDE_CALLS \
	CALL(recv_all, sockets(); write(ends[1], "half", 4); LATER(write(ends[1], "more", 4)); recv(ends[0], big, 8, MSG_WAITALL)) \
	CALL(write, LATER(sip()); delivered(write(ends[1], big, BIG))) \
	CALL(writev, LATER(sip()); delivered(writev(ends[1], pieces(), UIO_MAXIOV))) \
	CALL(send, sockets(); LATER(sip()); delivered(send(ends[1], big, BIG, 0))) \
	CALL(sendmsg, sockets(); LATER(sip()); delivered(sendmsg(ends[1], &(struct msghdr){ .msg_iov = pieces(), .msg_iovlen = UIO_MAXIOV }, 0))) \
	CALL(read_random, until_time_is_up(open("/dev/urandom", O_RDONLY))) \
	CALL(getrandom, until_time_is_up(-1))

#ifdef __x86_64__
#define WIDE_CALLS \
	CALL(timers, row_of_timers()) \
	CALL(semtimedop, semtimedop(semget(IPC_PRIVATE, 1, 0600), &(struct sembuf){ 0, -1, 0 }, 1, &span)) \
	CALL(semop, int it = semget(IPC_PRIVATE, 1, 0600); LATER(semop(it, &(struct sembuf){ 0, 1, 0 }, 1)); \
	     semop(it, &(struct sembuf){ 0, -1, 0 }, 1)) \
	CALL(msgrcv, int it = msgget(IPC_PRIVATE, 0600); LATER(msgsnd(it, (long[]){ 1, 1 }, 8, 0)); msgrcv(it, big, 8, 0, 0)) \
	CALL(io_getevents, aio_context_t it = 0; syscall(SYS_io_setup, 1, &it); syscall(SYS_io_getevents, it, 1, 1, big, &span)) \
	CALL(socket_timeout, sockets(); setsockopt(ends[0], SOL_SOCKET, SO_RCVTIMEO, &span_us, sizeof(span_us)); \
	     recv(ends[0], big, 1, 0)) \
	CALL(accept, struct sockaddr_in at = { AF_INET, 0, { htonl(INADDR_LOOPBACK) } }; int fd = socket(AF_INET, SOCK_STREAM, 0); \
	     bind(fd, (void *)&at, sizeof(at)); listen(fd, 1); getsockname(fd, (void *)&at, &(socklen_t){ sizeof(at) }); \
	     LATER(connect(socket(AF_INET, SOCK_STREAM, 0), (void *)&at, sizeof(at))); accept(fd, NULL, NULL) >= 0)
#else
#define WIDE_CALLS
#endif

#define CALL(name, ...) static long call_##name(void) { return ({ __VA_ARGS__; }); }
CALLS
#undef CALL
#define CALL(name, ...) { #name, call_##name },
static const struct { const char *name; long (*make)(void); } calls[] = { CALLS };
#define COUNT (sizeof(calls) / sizeof(*calls))

int main(int count, char **arguments)
{
	char (*lines)[80] = mmap(NULL, COUNT * 80, PROT_READ | PROT_WRITE, MAP_SHARED | MAP_ANONYMOUS, -1, 0);

	ms = atoi(arguments[1]);
	span = (struct timespec){ ms / 1000, ms % 1000 * 1000000 };
	span_us = (struct timeval){ ms / 1000, ms % 1000 * 1000 };
	sigaddset(&alarms, SIGALRM);
	sigaction(SIGALRM, &(struct sigaction){ .sa_handler = handle }, NULL);
	for (int i = 0; i < BIG; i++)
		big[i] = i % 251;
	for (size_t i = 0; i < COUNT; i++) {
		int wanted = count == 2;

		for (int given = 2; given < count; given++)
			wanted |= !strcmp(arguments[given], calls[i].name);
		if (wanted)
			sprintf(lines[i], "%s died\n", calls[i].name);
		if (wanted && !fork()) {
			pipe(ends);
			clock_gettime(CLOCK_MONOTONIC, &began);
			long result = calls[i].make();
			const char *error = result == -1 ? strerrorname_np(errno) : "";

			/* A socket's timeout is counted in ticks of up to 10 ms. */
			sprintf(lines[i], "%s %ld%s%s\n", calls[i].name, result, error, elapsed_ms() < ms - 10 ? " early" : "");
			return 0;
		}
	}
	while (wait(NULL) > 0)
		;
	for (size_t i = 0; i < COUNT; i++)
		fputs(lines[i], stdout);
	return 0;
}
