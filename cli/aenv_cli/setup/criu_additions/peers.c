/*
 * Who is at the other end of a Unix socket, as SO_PEERCRED tells. PostgreSQL, tmux and others log users in by it.
 *
 * The kernel notes the user who calls listen(), connect() or socketpair(), and in a restore that would be root
 * every time. So those calls are made as the user who made them before.
 */
#include <sys/prctl.h>
#include <sys/socket.h>
#include <sys/un.h>
#include <unistd.h>

#include "aenv.h"

#define IMAGE "aenv-peers"

static struct peer {
	uint32_t socket, uid, gid;
} *peers;
static ssize_t peer_bytes;

/* The ids are the guest's. A listener is its own peer. */
int aenv_save_peer(int images, uint32_t socket, uid_t uid, gid_t gid)
{
	return uid || gid ? aenv_append(images, IMAGE, &(struct peer){ socket, uid, gid }, sizeof(*peers)) : 0;
}

int aenv_load_peers(int images)
{
	return (peer_bytes = aenv_load(images, IMAGE, (void **)&peers)) < 0 ? -1 : 0;
}

static struct peer peer_of(uint32_t socket)
{
	for (size_t i = 0; i < peer_bytes / sizeof(*peers); i++)
		if (peers[i].socket == socket)
			return peers[i];
	return (struct peer){ 0 };
}

/* Changing the user makes a process undumpable, which closes its /proc entry to the rest of the restore. */
#define AS(who, call) \
	({ \
		int failed = setegid((who).gid) || seteuid((who).uid) || (call); \
		seteuid(0) || setegid(0) || prctl(PR_SET_DUMPABLE, 1) || failed ? -1 : 0; \
	})

int aenv_listen(uint32_t socket, int fd, int backlog)
{
	struct peer owner = peer_of(socket);

	return AS(owner, listen(fd, backlog));
}

int aenv_socket_pair(uint32_t first, uint32_t second, int type, int ends[2])
{
	struct peer client = peer_of(second), server = peer_of(first);
	struct sockaddr_un address = { AF_UNIX };
	socklen_t length = sizeof(address);
	int listener, broken;

	if (type == SOCK_DGRAM || (client.uid == server.uid && client.gid == server.gid))
		return AS(server, socketpair(AF_UNIX, type, 0, ends));
	/* Bound to no name, it is given an abstract one. */
	listener = socket(AF_UNIX, type, 0);
	ends[0] = socket(AF_UNIX, type, 0);
	broken = bind(listener, (void *)&address, sizeof(address.sun_family)) ||
		 getsockname(listener, (void *)&address, &length) || AS(server, listen(listener, 1)) ||
		 AS(client, connect(ends[0], (void *)&address, length)) || (ends[1] = accept(listener, NULL, NULL)) < 0;
	close(listener);
	return -broken;
}
