/* What waits in a Unix socket. CRIU peeks at it packet by packet, and a restore sends each packet again. */
#include <poll.h>
#include <stddef.h>
#include <sys/ioctl.h>
#include <sys/socket.h>

#include "aenv.h"

#define PEEK (MSG_PEEK | MSG_DONTWAIT)

static int option(int socket, int name)
{
	int value = 0;

	getsockopt(socket, SOL_SOCKET, name, &value, &(socklen_t){ sizeof(value) });
	return value;
}

static int events(int socket)
{
	struct pollfd watch = { socket, POLLIN | POLLRDHUP };

	poll(&watch, 1, 0);
	return watch.revents;
}

/* The bytes that the next peek would give, if descriptors come with them, and otherwise 0. */
static ssize_t bytes_with_descriptors(int socket, struct iovec *buffer)
{
	struct msghdr message = { .msg_iov = buffer, .msg_iovlen = 1 };
	int offset = option(socket, SO_PEEK_OFF);
	ssize_t bytes = recvmsg(socket, &message, PEEK);

	setsockopt(socket, SOL_SOCKET, SO_PEEK_OFF, &offset, sizeof(offset));
	return message.msg_flags & MSG_CTRUNC ? bytes : 0;
}

/*
 * A stream joins plain bytes to the packet with descriptors that follows them. Sent again as one, the descriptors
 * would come with the first byte, and a plain read of that byte would close them.
 *
 * A shorter peek brings the descriptors too. But the kernel stops before a packet that it cannot copy, so a buffer
 * whose last byte is not mapped gives the plain bytes alone.
 */
ssize_t aenv_peek_packet(int socket, struct msghdr *message)
{
	struct iovec *buffer = message->msg_iov;
	ssize_t bytes = option(socket, SO_TYPE) == SOCK_STREAM ? bytes_with_descriptors(socket, buffer) : 0;

	if (bytes > 1) {
		struct iovec parts[] = { { buffer->iov_base, bytes - 1 }, { NULL, 1 } };
		struct msghdr plain = *message;

		plain.msg_iov = parts;
		plain.msg_iovlen = 2;
		if ((bytes = recvmsg(socket, &plain, PEEK)) > 0) {
			*message = plain;
			message->msg_iov = buffer;
			message->msg_iovlen = 1;
			return bytes;
		}
	}
	return recvmsg(socket, message, PEEK);
}

/* Whether a peek that gave no bytes has met the end. If not, it has met an empty message. */
bool aenv_is_at_end(int socket)
{
	int type = option(socket, SO_TYPE), queued = 0;

	if (type != SOCK_SEQPACKET)
		return type == SOCK_STREAM;
	ioctl(socket, FIONREAD, &queued);
	return events(socket) & POLLRDHUP && (!queued || option(socket, SO_PEEK_OFF) >= queued);
}

/* Whether the next message is empty, which makes the whole queue seem so to CRIU. */
bool aenv_has_empty_message(int socket)
{
	/* A peek would take the socket's pending error away. */
	return !(events(socket) & POLLERR) && !recv(socket, NULL, 0, PEEK | MSG_TRUNC) && !aenv_is_at_end(socket);
}

/* A restore sends all that a socket has received from a single address, so an answer could go astray. */
bool aenv_loses_its_sender(int socket, const struct msghdr *message)
{
	struct sockaddr_storage peer;

	return message->msg_namelen > sizeof(sa_family_t) &&
	       getpeername(socket, (void *)&peer, &(socklen_t){ sizeof(peer) });
}
