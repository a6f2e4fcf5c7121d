/*
 * Bytes that wait in a terminal: typed and not yet read, or printed and not yet shown.
 *
 * The only way to save them is to read them and write them back. Done plainly, that misses a line that is half
 * typed, echoes the input again, and turns each "\r\n" into "\r\r\n". So the terminal's processing is switched
 * off meanwhile, and input goes back through TIOCSTI, which unlike a write has finished when it returns.
 */
#include <errno.h>
#include <fcntl.h>
#include <poll.h>
#include <stdio.h>
#include <sys/ioctl.h>
#include <sys/syscall.h>
#include <termios.h>
#include <unistd.h>

#include "aenv.h"

#define IMAGE "aenv-terminals"
/* The line discipline holds this much input. More waits before it, not yet echoed. */
#define PROCESSED_BYTES 4095
/* Twice what the kernel buffers in one direction. */
#define MAX_BYTES (1 << 17)
#define WRITE_ATTEMPTS 1000

/* In the image, each is followed by its input and its output. */
static struct {
	/* The guest's id of a process that holds the master, and its descriptor. */
	int32_t holder, number;
	uint32_t input_size, output_size;
} entry;
static char input[MAX_BYTES], output[MAX_BYTES];

static int open_slave(int master)
{
	return ioctl(master, TIOCGPTPEER, O_RDWR | O_NOCTTY | O_NONBLOCK);
}

/* Lines still end where they did, and nothing else has a meaning. */
static struct termios inert(struct termios settings)
{
	settings.c_iflag = settings.c_oflag = 0;
	settings.c_lflag &= ICANON;
	settings.c_cc[VERASE] = settings.c_cc[VKILL] = _POSIX_VDISABLE;
	settings.c_cc[VMIN] = 1;
	return settings;
}

static void take_input(int slave, struct termios settings)
{
	ssize_t count;

	while (entry.input_size < MAX_BYTES - 1 &&
	       (count = read(slave, input + entry.input_size, MAX_BYTES - 1 - entry.input_size)) >= 0) {
		cc_t last = count ? input[entry.input_size + count - 1] : _POSIX_VDISABLE;

		entry.input_size += count;
		if (settings.c_lflag & ICANON && last != '\n' && (!last || last != settings.c_cc[VEOL]))
			input[entry.input_size++] = settings.c_cc[VEOF];
	}
	if (settings.c_lflag & ICANON) {
		settings.c_lflag = 0;
		tcsetattr(slave, TCSANOW, &settings);
		take_input(slave, settings);
	}
}

static void take_output(int master)
{
	int packets = 0, off = 0;
	ssize_t count;

	ioctl(master, TIOCGPKT, &packets);
	ioctl(master, TIOCPKT, &off);
	while ((count = read(master, output + entry.output_size, MAX_BYTES - entry.output_size)) > 0)
		entry.output_size += count;
	ioctl(master, TIOCPKT, &packets);
}

/* Room comes as the kernel moves earlier bytes along. */
static bool write_all(int fd, const char *data, size_t size)
{
	for (int attempt = 0; size && attempt < WRITE_ATTEMPTS; attempt++) {
		ssize_t count = write(fd, data, size);

		if (count > 0) {
			data += count;
			size -= count;
		} else {
			usleep(1000);
		}
	}
	return !size;
}

/* Takes the bytes out if `take`, and in any case puts them in. */
static int refill(int master, bool take, bool with_input)
{
	int slave = open_slave(master), flags = fcntl(master, F_GETFL);
	struct termios settings, quiet;
	size_t typed = 0;
	bool whole;

	if (slave < 0 || tcgetattr(slave, &settings))
		return -1;
	quiet = inert(settings);
	fcntl(master, F_SETFL, flags | O_NONBLOCK);
	if (take) {
		/* Waits for input that is on its way, so that it is still echoed. */
		poll(&(struct pollfd){ slave, POLLIN, 0 }, 1, 0);
		tcsetattr(slave, TCSANOW, &quiet);
		if (with_input)
			take_input(slave, quiet);
		take_output(master);
	}
	tcsetattr(slave, TCSANOW, &quiet);
	whole = write_all(slave, output, entry.output_size);
	while (typed < entry.input_size && typed < PROCESSED_BYTES && !ioctl(slave, TIOCSTI, input + typed))
		typed++;
	tcsetattr(slave, TCSANOW, &settings);
	whole &= write_all(master, input + typed, entry.input_size - typed);
	fcntl(master, F_SETFL, flags);
	close(slave);
	return whole ? 0 : -1;
}

int aenv_save_terminal(int images, pid_t holder, int number, int master, bool slave_is_open)
{
	struct pollfd state = { master, POLLIN, 0 };
	bool was_closed = poll(&state, 1, 0) > 0 && state.revents & POLLHUP;

	/* Opening and closing a slave that nobody has opened yet would hang its master up. */
	if (!slave_is_open && !was_closed)
		return 0;
	entry = (typeof(entry)){ aenv_guest_id(holder), number, 0, 0 };
	if (refill(master, true, slave_is_open))
		return -1;
	/* An entry with no bytes makes a restore hang the master up again. */
	if (!entry.input_size && !entry.output_size && !was_closed)
		return 0;
	if (aenv_append(images, IMAGE, &entry, sizeof(entry)) || aenv_append(images, IMAGE, input, entry.input_size))
		return -1;
	return aenv_append(images, IMAGE, output, entry.output_size);
}

int aenv_restore_terminals(int images, pid_t (*host_id)(pid_t))
{
	int fd = openat(images, IMAGE, O_RDONLY), failed = 0;
	FILE *image;

	if (fd < 0 || !(image = fdopen(fd, "r")))
		return errno == ENOENT ? 0 : -1;
	while (!failed && fread(&entry, sizeof(entry), 1, image)) {
		int process = syscall(SYS_pidfd_open, host_id(entry.holder), 0);
		int master = syscall(SYS_pidfd_getfd, process, entry.number, 0);

		failed = entry.input_size > MAX_BYTES || entry.output_size > MAX_BYTES ||
			 fread(input, 1, entry.input_size, image) != entry.input_size ||
			 fread(output, 1, entry.output_size, image) != entry.output_size || refill(master, false, false);
		close(master);
		close(process);
	}
	fclose(image);
	return -failed;
}
