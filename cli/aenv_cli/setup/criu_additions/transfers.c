/*
 * Reads and writes that the stop cut short.
 *
 * A blocking write to a pipe, a socket or a terminal returns early if its thread is stopped after some bytes
 * have gone. So do recv(MSG_WAITALL) and reads of random bytes, after which `dd` leaves a shorter file. Starting
 * the call again would move those bytes twice. So the thread is sent to a few instructions of ours, which make
 * the call for the rest, and return the sum to where the program made its own.
 */
#include <fcntl.h>
#include <linux/net.h>
#include <signal.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/ptrace.h>
#include <sys/socket.h>
#include <sys/stat.h>
#include <sys/sysmacros.h>
#include <sys/uio.h>
#include <sys/wait.h>

#include "aenv.h"

#define MEMORY_DEVICES 1
#define SOCKETCALL 102
#define ARGUMENTS 6
#define MAX_ERRNO 4095

enum kind { READ, WRITE, WRITEV, SENDTO, SENDMSG, RECVFROM, GETRANDOM, KINDS };

struct transfer {
	enum kind kind;
	uint64_t arguments[ARGUMENTS];
};

/* On the thread's stack, just below the red zone. Go leaves only some hundred bytes there. */
struct frame {
	uint64_t rip, done, scratch, number, arguments[ARGUMENTS];
};

/* A msghdr and an iovec are rows of words in either ABI. */
enum { MESSAGE_PIECES = 2, MESSAGE_CONTROL_SIZE = 5, MESSAGE_WORDS = 7 };

/* The detours below have both numbers written out. The scratch is a mapping for a message and its pieces. */
#define FRAME_DEPTH 208
#define SCRATCH_SIZE 20480
_Static_assert(FRAME_DEPTH == AENV_RED_ZONE + sizeof(struct frame), "the detours pop the frame");
_Static_assert(SCRATCH_SIZE >= 8 * (MESSAGE_WORDS + 2 * UIO_MAXIOV), "the longest list of pieces fits");

/*
 * Each makes the call, adds to `done`, unmaps the scratch if there is one, and returns with the program's registers.
 * An error after some bytes have moved is not reported, as in the kernel. Every 64-bit call overwrites rcx.
 */
extern const char aenv_detour[], aenv_detour_32[], aenv_detour_end[];
__asm__(".pushsection .rodata\n"
	"aenv_detour:\n"
	"	syscall\n"
	"	test %rax, %rax\n"
	"	js 1f\n"
	"	add %rax, 8(%rsp)\n"
	"1:	mov 16(%rsp), %rdi\n"
	"	test %rdi, %rdi\n"
	"	jz 2f\n"
	"	mov $20480, %esi\n"
	"	mov $11, %eax\n"
	"	syscall\n"
	"2:	mov 8(%rsp), %rax\n"
	"	mov 32(%rsp), %rdi\n"
	"	mov 40(%rsp), %rsi\n"
	"	mov 48(%rsp), %rdx\n"
	"	mov (%rsp), %rcx\n"
	"	lea 208(%rsp), %rsp\n"
	"	jmp *%rcx\n"
	"aenv_detour_32:\n"
	".code32\n"
	"	int $0x80\n"
	"	test %eax, %eax\n"
	"	js 1f\n"
	"	add %eax, 8(%esp)\n"
	"1:	mov 16(%esp), %ebx\n"
	"	test %ebx, %ebx\n"
	"	jz 2f\n"
	"	mov $20480, %ecx\n"
	"	mov $91, %eax\n"
	"	int $0x80\n"
	"2:	mov 8(%esp), %eax\n"
	"	mov 32(%esp), %ebx\n"
	"	mov 40(%esp), %ecx\n"
	"	mov 48(%esp), %edx\n"
	"	mov 56(%esp), %esi\n"
	"	mov 64(%esp), %edi\n"
	"	mov 72(%esp), %ebp\n"
	"	ret $(208 - 4)\n"
	".code64\n"
	"aenv_detour_end:\n"
	".popsection");

static const struct abi {
	int word, mmap, numbers[KINDS];
	/* The page that holds the detour, in a process that has needed it. */
	uint64_t detour;
	const char *code, *code_end;
} native = { 8, 9, { 0, 1, 20, 44, 46, 45, 318 }, 0x7000ae000000, aenv_detour, aenv_detour_32 },
  narrow = { 4, 192, { 3, 4, 146, 369, 370, 371, 355 }, 0xae0000, aenv_detour_32, aenv_detour_end };

static uint64_t as_word(const struct abi *abi, uint64_t value)
{
	return abi == &narrow ? (uint32_t)value : value;
}

static bool peek_words(pid_t tid, const struct abi *abi, uint64_t address, uint64_t *words, size_t count)
{
	if (!aenv_peek(tid, address, words, count * abi->word))
		return false;
	while (count--) {
		uint64_t word = 0;

		memcpy(&word, (char *)words + count * abi->word, abi->word);
		words[count] = word;
	}
	return true;
}

/* Packs `words` in place. */
static bool poke_words(pid_t tid, const struct abi *abi, uint64_t address, uint64_t *words, size_t count)
{
	for (size_t i = 0; i < count; i++)
		memmove((char *)words + i * abi->word, words + i, abi->word);
	return aenv_poke(tid, address, words, count * abi->word);
}

/* Has the thread map memory, by the instruction that it has just run. At 0 means anywhere. Returns where, or 0. */
static uint64_t map(pid_t tid, const struct abi *abi, const struct user_regs_struct *regs, uint64_t at, size_t size,
		    int access)
{
	uint64_t arguments[] = { at, size, access, MAP_PRIVATE | MAP_ANONYMOUS | (at ? MAP_FIXED_NOREPLACE : 0), -1, 0 };
	struct user_regs_struct call = *regs;
	uint64_t mask, all = ~0ULL;
	int status, stops = 0;

	call.rip -= AENV_SYSCALL_BYTES;
	call.orig_rax = -1;
	call.rax = abi->mmap;
	for (int i = 0; i < ARGUMENTS; i++)
		*aenv_argument(&call, i) = as_word(abi, arguments[i]);
	if (ptrace(PTRACE_GETSIGMASK, tid, sizeof(mask), &mask))
		return 0;
	ptrace(PTRACE_SETSIGMASK, tid, sizeof(all), &all);
	ptrace(PTRACE_SETREGS, tid, NULL, &call);
	/* It stops on its way into the call, and on its way out. */
	while (stops < 2 && !ptrace(PTRACE_SYSCALL, tid, NULL, NULL) && waitpid(tid, &status, __WALL) == tid)
		stops += WSTOPSIG(status) == (SIGTRAP | 0x80);
	ptrace(PTRACE_GETREGS, tid, NULL, &call);
	ptrace(PTRACE_SETREGS, tid, NULL, regs);
	ptrace(PTRACE_SETSIGMASK, tid, sizeof(mask), &mask);
	return stops == 2 && as_word(abi, -call.rax) > MAX_ERRNO ? as_word(abi, call.rax) : 0;
}

static bool provide_detour(pid_t tid, const struct abi *abi, const struct user_regs_struct *regs)
{
	size_t size = abi->code_end - abi->code;
	char present[size];

	if (aenv_peek(tid, abi->detour, present, size))
		return !memcmp(present, abi->code, size);
	return map(tid, abi, regs, abi->detour, size, PROT_READ | PROT_EXEC) && aenv_poke(tid, abi->detour, abi->code, size);
}

/* The program's own call, if it is a transfer. One through socketcall() is turned into the call that it stands for. */
static bool decode(pid_t tid, const struct abi *abi, const struct frame *frame, struct transfer *call)
{
	static const struct {
		enum kind kind;
		int arguments;
	} socket_calls[SYS_SENDMSG + 1] = {
		[SYS_SEND] = { SENDTO, 4 },	  [SYS_SENDTO] = { SENDTO, 6 },	  [SYS_RECV] = { RECVFROM, 4 },
		[SYS_RECVFROM] = { RECVFROM, 6 }, [SYS_SENDMSG] = { SENDMSG, 3 },
	};
	uint64_t which = frame->arguments[0];

	if (abi == &narrow && frame->number == SOCKETCALL) {
		if (which > SYS_SENDMSG || !socket_calls[which].arguments)
			return false;
		*call = (struct transfer){ socket_calls[which].kind };
		return peek_words(tid, abi, frame->arguments[1], call->arguments, socket_calls[which].arguments);
	}
	memcpy(call->arguments, frame->arguments, sizeof(call->arguments));
	for (call->kind = 0; call->kind < KINDS; call->kind++)
		if (abi->numbers[call->kind] == frame->number)
			return true;
	return false;
}

/* Whether the call, undisturbed, returns only once all bytes have moved. */
static bool moves_everything(pid_t tid, const struct transfer *call)
{
	int fd = call->arguments[0], flags = 0;
	char path[64], info[256];
	struct stat file;

	if (call->kind == GETRANDOM)
		return true;
	if (call->kind == SENDTO || call->kind == RECVFROM || call->kind == SENDMSG)
		flags = call->arguments[call->kind == SENDMSG ? 2 : 3];
	snprintf(path, sizeof(path), "/proc/%d/fd/%d", tid, fd);
	if (stat(path, &file) || S_ISREG(file.st_mode))
		return false;
	if (call->kind == READ)
		return S_ISCHR(file.st_mode) && major(file.st_rdev) == MEMORY_DEVICES;
	snprintf(path, sizeof(path), "fdinfo/%d", fd);
	if (!aenv_read_proc(tid, path, info, sizeof(info)) || strtol(aenv_field(info, "flags"), NULL, 8) & O_NONBLOCK)
		return false;
	return !(flags & (MSG_DONTWAIT | MSG_PEEK)) && (call->kind != RECVFROM || flags & MSG_WAITALL);
}

/* Moves a buffer's address and length past `*done` bytes, or as many as it has. Whether any of it is left. */
static bool skip(uint64_t buffer[2], uint64_t *done)
{
	uint64_t bytes = *done < buffer[1] ? *done : buffer[1];

	buffer[0] += bytes;
	buffer[1] -= bytes;
	*done -= bytes;
	return buffer[1];
}

/* Points the arguments at what is left. False if nothing is. */
static bool skip_done(pid_t tid, const struct abi *abi, const struct user_regs_struct *regs, struct frame *frame,
		      struct transfer *call)
{
	uint64_t message[MESSAGE_WORDS + 2 * UIO_MAXIOV] = { 0 }, *pieces = message + MESSAGE_WORDS, done = frame->done;
	/* The address of the pieces, and their number. */
	uint64_t *list = call->kind == SENDMSG ? message + MESSAGE_PIECES : call->arguments + 1;
	bool is_left = false;

	if (call->kind != WRITEV && call->kind != SENDMSG)
		return skip(call->arguments + (call->kind != GETRANDOM), &done);
	if (call->kind == SENDMSG && !peek_words(tid, abi, call->arguments[1], message, MESSAGE_WORDS))
		return false;
	if (list[1] > UIO_MAXIOV || !peek_words(tid, abi, list[0], pieces, 2 * list[1]))
		return false;
	for (size_t i = 0; i < list[1]; i++)
		is_left |= skip(pieces + 2 * i, &done);
	if (is_left && !frame->scratch)
		frame->scratch = map(tid, abi, regs, 0, SCRATCH_SIZE, PROT_READ | PROT_WRITE);
	if (!is_left || !frame->scratch)
		return false;
	list[0] = frame->scratch + MESSAGE_WORDS * abi->word;
	if (call->kind == SENDMSG) {
		message[MESSAGE_CONTROL_SIZE] = 0; /* it went with the first byte */
		call->arguments[1] = frame->scratch;
	}
	return poke_words(tid, abi, frame->scratch, message, MESSAGE_WORDS + 2 * list[1]);
}

/* Just after an earlier stop, the kernel has stepped back to the call and put its number where a result would be. */
static bool is_about_to_restart(pid_t tid, const struct abi *abi, const struct user_regs_struct *regs)
{
	char next[AENV_SYSCALL_BYTES];

	return (int)regs->rax == (int)regs->orig_rax && aenv_peek(tid, regs->rip, next, sizeof(next)) &&
	       !memcmp(next, abi->code, sizeof(next));
}

/* Changes `regs` to those of a call for the rest, which the kernel is about to start. False if there is none. */
bool aenv_continue_transfer(pid_t tid, struct user_regs_struct *regs)
{
	const struct abi *abi = aenv_is_32_bit(regs) ? &narrow : &native;
	/* From an earlier stop. Then it goes on from the program's own call, which is in the frame. */
	bool on_detour = regs->rip == abi->detour + AENV_SYSCALL_BYTES;
	uint64_t frame_at = regs->rsp - (on_detour ? 0 : FRAME_DEPTH);
	struct frame frame = { .rip = regs->rip, .number = regs->orig_rax };
	struct transfer call;

	for (int i = 0; i < ARGUMENTS; i++)
		frame.arguments[i] = as_word(abi, *aenv_argument(regs, i));
	/* No call moves 2 GiB or more. */
	if ((int)regs->rax <= 0 || is_about_to_restart(tid, abi, regs))
		return false;
	if (on_detour && !aenv_peek(tid, frame_at, &frame, sizeof(frame)))
		return false;
	frame.done += (int)regs->rax;
	if (!decode(tid, abi, &frame, &call) || !moves_everything(tid, &call) || !skip_done(tid, abi, regs, &frame, &call) ||
	    !provide_detour(tid, abi, regs) || !aenv_poke(tid, frame_at, &frame, sizeof(frame)))
		return false;
	for (int i = 0; i < ARGUMENTS; i++)
		*aenv_argument(regs, i) = call.arguments[i];
	regs->orig_rax = abi->numbers[call.kind];
	regs->rax = -AENV_RESTART_UNLESS_HANDLED;
	regs->rip = abi->detour + AENV_SYSCALL_BYTES;
	regs->rsp = frame_at;
	return true;
}
