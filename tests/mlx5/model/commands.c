/*
 * What a test asks of the model, on the socket MLX5MODEL_SOCKET: a command a line, and a line of
 * JSON in reply.
 *
 *   counters                             the counters, the stream's progress and the memberships
 *   wqes                                 the send WQEs since the last `wqes`, which starts the
 * recording stream PORT SIZE GROUPS COUNT WINDOW numbered packets, of which WINDOW may be
 * unforwarded count SIZE GROUPS BURST ROUNDS       a forwarder's instructions for a packet from
 * InfiniBand time SIZE GROUPS BURST ROUNDS        its nanoseconds stall PORT 0|1 whether the port
 * leaves sends in their queues fail-sends PORT COUNT                so many of the port's next
 * sends fail fail-qps PORT                        the port's QPs go to ERR
 */
#include "model.h"
#include <sys/socket.h>
#include <sys/un.h>

static struct {
	FILE *file;
	char *text;
	size_t size;
} wqes;

/* Bytes that the adapter ignores are given as zero, and so is the QP's number, which it has
 * checked. */
void record_wqe(const uint8_t *wqe, uint32_t segments)
{
	_Alignas(BLOCK) uint8_t bytes[MOST_SEGMENTS * SEGMENT] = { 0 };
	struct mlx5_wqe_ctrl_seg *control = (void *)bytes;
	uint32_t size = segments * SEGMENT, header = HEADER_SEGMENTS * SEGMENT;
	if (!wqes.file)
		return;
	uint32_t count = size > header ? be32toh(*(const __be32 *)(wqe + header)) : 0;
	memcpy(bytes, wqe,
	       (count & MLX5_INLINE_SEG) ? header + 4 + (count & ~MLX5_INLINE_SEG) : size);
	control->qpn_ds &= htobe32(0xff);
	if ((be32toh(control->opmod_idx_opcode) & 0xff) != MLX5_OPCODE_SEND_IMM)
		control->imm = 0;
	fputs(ftell(wqes.file) ? ",\"" : "\"", wqes.file);
	for (uint32_t i = 0; i < size; i++)
		fprintf(wqes.file, i && i % SEGMENT == 0 ? " %02x" : "%02x", bytes[i]);
	fputs("\"", wqes.file);
}

static void report_wqes(FILE *out)
{
	if (wqes.file)
		fclose(wqes.file);
	fprintf(out, "[%s]", wqes.text ?: "");
	free(wqes.text);
	wqes.file = open_memstream(&wqes.text, &wqes.size);
}

/* Those that would bring packets to a QP, or that only send. */
static int working_members(void)
{
	int count = 0;
	EACH(struct member, m, members) {
		bool working = m->send_only;
		EACH_OF(attachment, a, &m->gid) {
			working |= a->qp->port == m->port && hears(a);
		}
		count += working;
	}
	return count;
}

#define SHOW(from, name) fprintf(out, ",\"" #name "\":%lu", from.name)

static void report_counters(FILE *out)
{
	fprintf(out, "{\"members\":%d", working_members());
	SHOW(counters, inline_sends);
	SHOW(counters, wrapped_sends);
	SHOW(counters, cq_events);
	SHOW(counters, overruns);
	SHOW(counters, misaddressed);
	SHOW(counters, violations);
	SHOW(counters, objects);
	SHOW(stream, offered);
	SHOW(stream, forwarded);
	SHOW(stream, misordered);
	SHOW(stream, corrupted);
	fputs("}", out);
}

static uint32_t number(char **rest)
{
	return (uint32_t)strtoul(*rest, rest, 10);
}
static int port_number(char **rest)
{
	return (int)(number(rest) % PORTS);
}

static void begin_stream(int port, bool measured, char **rest)
{
	stream = (struct stream){ .active = true, .headers_only = measured, .port = port };
	stream.size = number(rest);
	stream.groups = number(rest);
	stream.left = measured ? INT64_MAX : number(rest);
	stream.window = measured ? 0 : number(rest);
	stream_begin();
}

static void measure_stream(FILE *out, bool counting, char **rest)
{
	begin_stream(IB, true, rest);
	uint32_t burst = number(rest);
	measure(out, counting, burst, number(rest));
	stream.left = 0;
}

static void fail_qps(int port)
{
	EACH(struct qp, qp, qps) {
		if (qp->port == port) {
			qp->state = IBV_QPS_ERR;
			qp->async_sent +=
				raise_async(qp->base.context, qp->user, IBV_EVENT_QP_FATAL);
		}
	}
}

/* The commands that have nothing to report. Returns whether it is one. */
static bool change(const char *command, char **rest)
{
	int port = port_number(rest);
	if (!strcmp(command, "stream"))
		begin_stream(port, false, rest);
	else if (!strcmp(command, "stall"))
		ports[port].egress_stalled = number(rest);
	else if (!strcmp(command, "fail-sends"))
		ports[port].failing_sends = (int)number(rest);
	else if (!strcmp(command, "fail-qps"))
		fail_qps(port);
	else
		return false;
	return true;
}

static void obey(char *line, FILE *out)
{
	char *rest;
	const char *command = strtok_r(line, " \n", &rest) ?: "";
	lock();
	update_clock();
	if (!strcmp(command, "counters"))
		report_counters(out);
	else if (!strcmp(command, "wqes"))
		report_wqes(out);
	else if (!strcmp(command, "count") || !strcmp(command, "time"))
		measure_stream(out, !strcmp(command, "count"), &rest);
	else
		fputs(change(command, &rest) ? "{}" : "{\"error\":\"no such command\"}", out);
	unlock();
	fputs("\n", out);
	fflush(out);
}

/* For one client, until it leaves. */
void serve_commands(const char *path)
{
	struct sockaddr_un address = { .sun_family = AF_UNIX };
	int listener = socket(AF_UNIX, SOCK_STREAM | SOCK_CLOEXEC, 0), client;
	strncpy(address.sun_path, path, sizeof address.sun_path - 1);
	if (bind(listener, (struct sockaddr *)&address, sizeof address) || listen(listener, 1) ||
	    (client = accept(listener, NULL, NULL)) < 0) {
		violation("cannot listen on %s: %m", path);
		_exit(1);
	}
	FILE *in = fdopen(client, "r"), *out = fdopen(dup(client), "w");
	char *line = NULL;
	for (size_t size = 0; getline(&line, &size, in) > 0;)
		obey(line, out);
	free(line);
	fclose(in);
	fclose(out);
}
