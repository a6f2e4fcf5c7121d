/* What aenv adds to CRIU, so that a program cannot tell that it was captured. hooks.patch calls these. */
#ifndef AENV_H
#define AENV_H

#include <stdbool.h>
#include <stdint.h>
#include <sys/stat.h>
#include <sys/types.h>
#include <sys/user.h>

#define AENV_SECOND 1000000000LL

/* tracee.c: a thread of the guest, seen from the host. */
int64_t aenv_now(void);
bool aenv_read_proc(pid_t tid, const char *name, char *text, size_t size);
const char *aenv_field(const char *text, const char *name);
pid_t aenv_guest_id(pid_t tid);
bool aenv_is_32_bit(const struct user_regs_struct *regs);
unsigned long long *aenv_argument(struct user_regs_struct *regs, int index);
bool aenv_peek(pid_t tid, uint64_t address, void *data, size_t size);
bool aenv_poke(pid_t tid, uint64_t address, const void *data, size_t size);

/* images.c: our own files in the folder `images`. */
int aenv_append(int images, const char *name, const void *data, size_t size);
ssize_t aenv_load(int images, const char *name, void **data);

/* clocks.c: when a sleeping thread's timeout ends, and how far a restored guest's clocks are behind. */
struct aenv_sleep {
	int64_t began;
	long switches;
};
bool aenv_observe_sleep(pid_t tid, struct aenv_sleep *sleep);
int64_t aenv_deadline(pid_t tid, const struct aenv_sleep *sleep, int64_t timeout);
extern int64_t aenv_lag;
int aenv_load_lag(void);
void aenv_catch_up(long *seconds, long *fraction, long per_second);
void aenv_note_signal_timer(int64_t seconds, int64_t nanoseconds);
int aenv_save_signal_timer(void);

/* waits.c: calls that the stop interrupted. The thread is ptrace-stopped for all but the first. */
void aenv_before_stop(pid_t tid);
void aenv_after_stop(pid_t tid);
void aenv_resume_waits(void);
int aenv_save_frozen_waits(void);
pid_t aenv_frozen_thread(size_t index);
int aenv_save_waits(int images);
int aenv_load_waits(int images);
void aenv_resume_restored_wait(pid_t tid);

/* signals.c: timers that fire while a process is being dumped. */
struct pstree_item;
void aenv_before_timers(void);
int aenv_add_late_signals(struct pstree_item *process);

/* transfers.c: reads and writes that the stop cut short. */
bool aenv_continue_transfer(pid_t tid, struct user_regs_struct *regs);

/* terminals.c: bytes that wait in a terminal. */
int aenv_save_terminal(int images, pid_t holder, int number, int master, bool slave_is_open);
int aenv_restore_terminals(int images, pid_t (*host_id)(pid_t));

/* changes.c: the pages of a large process that need not be saved again. */
struct parasite_ctl;
int aenv_track_dumped(struct parasite_ctl *process, pid_t pid, pid_t id);
int aenv_load_large(int images);
void aenv_offer_tracker(pid_t id);
void aenv_track_restored(pid_t (*host_id)(pid_t));

/* deleted.c: where a deleted file or folder is put while it is opened again. */
char *aenv_place_deleted(const char *mount, const char *path, unsigned id);
void aenv_note_folder_times(int root, const char *path);
void aenv_reset_folder_times(void);

/* pids.c: the pid that the guest gives out next, or 0. */
extern pid_t aenv_next_pid;
int aenv_save_next_pid(int images, pid_t init);
int aenv_load_next_pid(int images);

/* peers.c: the users at the ends of Unix sockets, which are named by CRIU's ids. */
int aenv_save_peer(int images, uint32_t socket, uid_t uid, gid_t gid);
int aenv_load_peers(int images);
int aenv_listen(uint32_t socket, int fd, int backlog);
int aenv_socket_pair(uint32_t first, uint32_t second, int type, int ends[2]);

/* queues.c: what waits in a Unix socket. */
struct msghdr;
/* More than the kernel puts in one packet of a stream. */
#define AENV_PACKET_BYTES (1 << 17)
ssize_t aenv_peek_packet(int socket, struct msghdr *message);
bool aenv_is_at_end(int socket);
bool aenv_has_empty_message(int socket);
bool aenv_loses_its_sender(int socket, const struct msghdr *message);

/* sockets.c: states that CRIU would save without complaint, and restore wrongly. */
struct inet_diag_msg;
bool aenv_is_unowned_connection(const struct inet_diag_msg *socket);
bool aenv_socket_has_moved(pid_t init, const char *name, const struct stat *file, bool deleted);

/* The kernel's codes for a call that is to start again. They never reach a program. */
enum { AENV_RESTART_SYS = 512, AENV_RESTART_ALWAYS, AENV_RESTART_UNLESS_HANDLED, AENV_RESTART_BLOCK = 516 };
/* A program may use this much below its stack pointer. */
#define AENV_RED_ZONE 128
#define AENV_SYSCALL_BYTES 2

#endif
