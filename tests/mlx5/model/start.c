/* The four adapters, as tests/mlx5/run puts them in sysfs, and the thread that plays them. */
#include "model.h"
#include <pthread.h>
#include <signal.h>

struct port ports[PORTS] = {
	[IB] = { .name = "mlx5_0", .netdev = "ib0", .lid = 7 },
	[ROCE] = { .name = "mlx5_1", .netdev = "eth0" },
	[PEER_IB] = { .name = "mlx5_2", .netdev = "ib1", .lid = 8 },
	[PEER_ROCE] = { .name = "mlx5_3", .netdev = "eth1" },
};

static void address(int port, const char *ip, const char *gid)
{
	inet_pton(AF_INET, ip, &ports[port].address);
	inet_pton(AF_INET6, gid, ports[port].gid.raw);
}

/* Doorbells are plain stores, which wake nobody. So it looks often while there is traffic, and less
 * often after. */
static void *play(void *)
{
	for (unsigned idle = 0;; idle++) {
		lock();
		update_clock();
		bool fed = stream_feed();
		if (run_adapter() || fed)
			idle = 0;
		unlock();
		usleep(idle < 100 ? 1 : 200);
	}
	return NULL;
}

static void *serve(void *path)
{
	serve_commands(path);
	return NULL;
}

/* The model's threads must not take the program's signals. */
static void spawn(void *(*body)(void *), void *argument)
{
	sigset_t all, before;
	pthread_t thread;
	sigfillset(&all);
	pthread_sigmask(SIG_SETMASK, &all, &before);
	pthread_create(&thread, NULL, body, argument);
	pthread_setname_np(thread, "mlx5model");
	pthread_sigmask(SIG_SETMASK, &before, NULL);
}

static void start_once(void)
{
	char *path = getenv("MLX5MODEL_SOCKET");
	address(IB, "192.0.2.1", "fe80::2:c903:0:10");
	address(ROCE, "198.51.100.1", "::ffff:198.51.100.1");
	address(PEER_IB, "192.0.2.2", "fe80::2:c903:0:12");
	address(PEER_ROCE, "198.51.100.2", "::ffff:198.51.100.2");
	update_clock();
	spawn(play, NULL);
	if (path)
		spawn(serve, path);
}

void start(void)
{
	static pthread_once_t once;
	pthread_once(&once, start_once);
}
