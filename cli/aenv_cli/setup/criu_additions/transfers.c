/*
 * Reads and writes that the stop cut short.
 *
 * A blocking write to a pipe, a socket or a terminal returns early if its thread is stopped after some bytes
 * have gone. So do recv(MSG_WAITALL) and reads of random bytes, after which `dd` leaves a shorter file. Starting
 * the call again would move those bytes twice. So the thread is sent to a few instructions of ours, which make
 * the call for the rest, and return the sum to where the program made its own.
 */
#include <fcntl.h>
#include <signal.h>
#include <stddef.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/ptrace.h>
#include <sys/socket.h>
#include <sys/stat.h>
#include <sys/syscall.h>
#include <sys/sysmacros.h>
#include <sys/wait.h>

#include "aenv.h"

/* The page that holds those instructions, in a process that has needed them. */
#define DETOUR 0x7000ae000000ULL
#define MEMORY_DEVICES 1
/* Go leaves only some hundred bytes below a goroutine's stack pointer. */
#define MAX_PIECES 16

/* On the thread's stack. */
struct frame {
	uint64_t done, rdi, rsi, rdx, rip, rsp;
	struct msghdr message;
	struct iovec pieces[MAX_PIECES];
};

/* An error after some bytes have moved is not reported, as in the kernel. Every system call overwrites rcx. */
extern const char aenv_detour[], aenv_detour_end[];
__asm__(".pushsection .rodata\n"
	"aenv_detour:\n"
	"	syscall\n"
	"	test %rax, %rax\n"
	"	jns 1f\n"
	"	xor %eax, %eax\n"
	"1:	add (%rsp), %rax\n"
	"	mov 8(%rsp), %rdi\n"
	"	mov 16(%rsp), %rsi\n"
	"	mov 24(%rsp), %rdx\n"
	"	mov 32(%rsp), %rcx\n"
	"	mov 40(%rsp), %rsp\n"
	"	jmp *%rcx\n"
	"aenv_detour_end:\n"
	".popsection");

/* Has the thread map the page, by the instruction that it has just run. */
static bool map_detour(pid_t tid, const struct user_regs_struct *regs)
{
	struct user_regs_struct call = *regs;
	uint64_t mask, all = ~0ULL;
	int status, stops = 0;

	call.rip -= AENV_SYSCALL_BYTES;
	call.orig_rax = call.r8 = -1;
	call.rax = SYS_mmap;
	call.rdi = DETOUR;
	call.rsi = aenv_detour_end - aenv_detour;
	call.rdx = PROT_READ | PROT_EXEC;
	call.r10 = MAP_PRIVATE | MAP_ANONYMOUS | MAP_FIXED_NOREPLACE;
	call.r9 = 0;
	if (ptrace(PTRACE_GETSIGMASK, tid, sizeof(mask), &mask))
		return false;
	ptrace(PTRACE_SETSIGMASK, tid, sizeof(all), &all);
	ptrace(PTRACE_SETREGS, tid, NULL, &call);
	/* It stops on its way into the call, and on its way out. */
	while (stops < 2 && !ptrace(PTRACE_SYSCALL, tid, NULL, NULL) && waitpid(tid, &status, __WALL) == tid)
		stops += WSTOPSIG(status) == (SIGTRAP | 0x80);
	ptrace(PTRACE_GETREGS, tid, NULL, &call);
	ptrace(PTRACE_SETREGS, tid, NULL, regs);
	ptrace(PTRACE_SETSIGMASK, tid, sizeof(mask), &mask);
	return call.rax == DETOUR;
}

static bool provide_detour(pid_t tid, const struct user_regs_struct *regs)
{
	size_t size = aenv_detour_end - aenv_detour;
	char present[64];

	if (aenv_peek(tid, DETOUR, present, size))
		return !memcmp(present, aenv_detour, size);
	return map_detour(tid, regs) && aenv_poke(tid, DETOUR, aenv_detour, size);
}

/* Whether the call, undisturbed, returns only once all bytes have moved. */
static bool moves_everything(pid_t tid, const struct user_regs_struct *regs)
{
	int number = regs->orig_rax, flags = 0;
	char path[64], info[256];
	struct stat file;

	switch (number) {
	case SYS_getrandom:
		return true;
	case SYS_sendto:
	case SYS_recvfrom:
		flags = regs->r10;
		break;
	case SYS_sendmsg:
		flags = regs->rdx;
	case SYS_read:
	case SYS_write:
	case SYS_writev:
		break;
	default:
		return false;
	}
	snprintf(path, sizeof(path), "/proc/%d/fd/%d", tid, (int)regs->rdi);
	if (stat(path, &file) || S_ISREG(file.st_mode))
		return false;
	if (number == SYS_read)
		return S_ISCHR(file.st_mode) && major(file.st_rdev) == MEMORY_DEVICES;
	snprintf(path, sizeof(path), "fdinfo/%d", (int)regs->rdi);
	if (!aenv_read_proc(tid, path, info, sizeof(info)) || strtol(aenv_field(info, "flags"), NULL, 8) & O_NONBLOCK)
		return false;
	return !(flags & (MSG_DONTWAIT | MSG_PEEK)) && (number != SYS_recvfrom || flags & MSG_WAITALL);
}

/* Copies the pieces that are still to go into the frame. Returns how many, or 0 if they do not fit. */
static size_t remaining_pieces(pid_t tid, uint64_t address, size_t count, struct frame *frame)
{
	struct iovec piece;
	uint64_t skip = frame->done;
	size_t kept = 0;

	for (size_t i = 0; i < count; i++) {
		if (!aenv_peek(tid, address + i * sizeof(piece), &piece, sizeof(piece)))
			return 0;
		if (skip >= piece.iov_len) {
			skip -= piece.iov_len;
			continue;
		}
		if (kept == MAX_PIECES)
			return 0;
		frame->pieces[kept++] = (struct iovec){ (char *)piece.iov_base + skip, piece.iov_len - skip };
		skip = 0;
	}
	return kept;
}

/* Points the arguments at what is left. False if nothing is. */
static bool skip_done(pid_t tid, struct user_regs_struct *regs, struct frame *frame)
{
	uint64_t pieces = regs->rsp + offsetof(struct frame, pieces);
	struct msghdr *message = &frame->message;
	unsigned long long *buffer = &regs->rsi, *length = &regs->rdx;

	if (regs->orig_rax == SYS_writev) {
		regs->rdx = remaining_pieces(tid, regs->rsi, regs->rdx, frame);
		regs->rsi = pieces;
		return regs->rdx;
	}
	if (regs->orig_rax == SYS_sendmsg) {
		if (!aenv_peek(tid, regs->rsi, message, sizeof(*message)))
			return false;
		message->msg_iovlen = remaining_pieces(tid, (uint64_t)message->msg_iov, message->msg_iovlen, frame);
		message->msg_iov = (struct iovec *)pieces;
		message->msg_controllen = 0; /* it went with the first byte */
		regs->rsi = regs->rsp + offsetof(struct frame, message);
		return message->msg_iovlen;
	}
	if (regs->orig_rax == SYS_getrandom) {
		buffer = &regs->rdi;
		length = &regs->rsi;
	}
	if (frame->done >= *length)
		return false;
	*buffer += frame->done;
	*length -= frame->done;
	return true;
}

/* Changes `regs` to those of a call for the rest, which the kernel is about to start. False if there is none. */
bool aenv_continue_transfer(pid_t tid, struct user_regs_struct *regs)
{
	struct frame frame = { 0, regs->rdi, regs->rsi, regs->rdx, regs->rip, regs->rsp };
	bool has_pieces = regs->orig_rax == SYS_writev || regs->orig_rax == SYS_sendmsg;
	size_t size = has_pieces ? sizeof(frame) : offsetof(struct frame, message);
	struct user_regs_struct next = *regs;

	if ((int64_t)regs->rax <= 0 || !moves_everything(tid, regs))
		return false;
	/* On the detour from an earlier stop: go on from the program's own call. */
	if (regs->rip == DETOUR + AENV_SYSCALL_BYTES && !aenv_peek(tid, regs->rsp, &frame, size))
		return false;
	frame.done += regs->rax;
	next.rdi = frame.rdi;
	next.rsi = frame.rsi;
	next.rdx = frame.rdx;
	next.rsp = (frame.rsp - AENV_RED_ZONE - size) & ~15ULL;
	next.rip = DETOUR + AENV_SYSCALL_BYTES;
	next.rax = -AENV_RESTART_UNLESS_HANDLED;
	if (!skip_done(tid, &next, &frame) || !provide_detour(tid, regs) || !aenv_poke(tid, next.rsp, &frame, size))
		return false;
	*regs = next;
	return true;
}
