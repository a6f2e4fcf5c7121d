/* States of sockets that CRIU would save without complaint, and restore wrongly. */
#include <errno.h>
#include <fcntl.h>
#include <linux/openat2.h>
#include <netinet/in.h>
#include <netinet/tcp.h>
#include <stdio.h>
#include <string.h>
#include <sys/syscall.h>
#include <unistd.h>

#include <linux/inet_diag.h>

#include "aenv.h"

/* 169.254/16, which has the guest's address towards the outside. Any other is loopback's or a private network's. */
#define LINK_LOCAL_NET 0xa9fe

/*
 * An end of a TCP connection within the guest or its private network that no process holds: it is not yet accepted,
 * or is closed with bytes unsent. A restore would leave the other end waiting for ever.
 */
bool aenv_is_unowned_connection(const struct inet_diag_msg *socket)
{
	const struct inet_diag_sockid *id = &socket->id;
	int last = socket->idiag_family == AF_INET ? 0 : 3;
	bool is_inside = ntohl(id->idiag_src[last]) >> 16 != LINK_LOCAL_NET ||
			 ntohl(id->idiag_dst[last]) >> 24 == IN_LOOPBACKNET ||
			 !memcmp(id->idiag_src, id->idiag_dst, sizeof(id->idiag_src));

	if (socket->idiag_inode || !is_inside)
		return false;
	return socket->idiag_state == TCP_ESTABLISHED || socket->idiag_state == TCP_CLOSE_WAIT ||
	       socket->idiag_wqueue > 1;
}

/* A restore binds a Unix socket to the name that it was first given, which must still be its name, or free. */
bool aenv_socket_has_moved(pid_t init, const char *name, const struct stat *file, bool deleted)
{
	struct open_how how = { .flags = O_PATH, .resolve = RESOLVE_IN_ROOT };
	struct stat found = { 0 };
	char path[32];
	int root, fd, error;

	if (name[0] != '/')
		return deleted && file->st_nlink;
	snprintf(path, sizeof(path), "/proc/%d/root", init);
	root = open(path, O_PATH);
	fd = syscall(SYS_openat2, root, name, &how, sizeof(how));
	error = fd < 0 ? errno : fstat(fd, &found);
	close(fd);
	close(root);
	if (deleted)
		return file->st_nlink || (error && error != ENOENT);
	return found.st_ino != file->st_ino || found.st_dev != file->st_dev;
}
