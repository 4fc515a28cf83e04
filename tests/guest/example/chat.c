/*
 * chat LOCAL_ADDRESS GROUP
 *
 * Sends each line of its input to a UD multicast group, and prints each datagram of the group.
 * The address chooses the port, on InfiniBand or RoCE. docs/contributing.md shows its test.
 */
#include <arpa/inet.h>
#include <err.h>
#include <errno.h>
#include <poll.h>
#include <rdma/rdma_verbs.h>
#include <stdio.h>
#include <string.h>
#include <unistd.h>

enum { RECEIVES = 16, LONGEST = 256, RETRY_MICROSECONDS = 200000 };

static struct {
    char out[LONGEST];
    struct slot {
        struct ibv_grh header;
        char text[LONGEST];
    } in[RECEIVES];
} buffers;

static struct rdma_cm_id *id;
static struct ibv_mr *region;
static struct sockaddr_in group;
/* NULL while the group is not joined. */
static struct ibv_ah *destination;
static uint32_t destination_qpn;

static void require(int succeeded, const char *call)
{
    if (!succeeded)
        err(1, "%s", call);
}

static struct sockaddr_in parse(const char *text)
{
    struct sockaddr_in address = { .sin_family = AF_INET };

    if (inet_pton(AF_INET, text, &address.sin_addr) != 1)
        errx(2, "%s is no IPv4 address", text);
    return address;
}

static void post(size_t index)
{
    struct slot *slot = &buffers.in[index];

    require(!rdma_post_recv(id, (void *)index, slot, sizeof(*slot), region), "rdma_post_recv");
}

static void open_port(struct sockaddr_in local)
{
    struct rdma_event_channel *channel = rdma_create_event_channel();
    struct ibv_qp_init_attr queue = {
        .qp_type = IBV_QPT_UD,
        .sq_sig_all = 1,
        .cap = { .max_send_wr = 1, .max_recv_wr = RECEIVES, .max_send_sge = 1, .max_recv_sge = 1 },
    };

    require(channel != NULL, "rdma_create_event_channel");
    require(!rdma_create_id(channel, &id, NULL, RDMA_PS_UDP), "rdma_create_id");
    require(!rdma_bind_addr(id, (struct sockaddr *)&local), "rdma_bind_addr");
    require(!rdma_create_qp(id, NULL, &queue), "rdma_create_qp");
    region = rdma_reg_msgs(id, &buffers, sizeof(buffers));
    require(region != NULL, "rdma_reg_msgs");
    for (size_t index = 0; index < RECEIVES; index++)
        post(index);
    require(!ibv_req_notify_cq(id->recv_cq, 0), "ibv_req_notify_cq");
}

static void join(void)
{
    /* A join fails until IPoIB is back in its broadcast group. */
    while (rdma_join_multicast(id, (struct sockaddr *)&group, NULL)) {
        require(errno == EADDRNOTAVAIL || errno == EAGAIN, "rdma_join_multicast");
        usleep(RETRY_MICROSECONDS);
    }
}

/* A restart of the subnet manager voids every membership, and so does a pulled cable. */
static void follow_membership(void)
{
    struct rdma_cm_event *event;
    enum rdma_cm_event_type type;

    require(!rdma_get_cm_event(id->channel, &event), "rdma_get_cm_event");
    type = event->event;
    if (type == RDMA_CM_EVENT_MULTICAST_JOIN) {
        destination = ibv_create_ah(id->pd, &event->param.ud.ah_attr);
        require(destination != NULL, "ibv_create_ah");
        destination_qpn = event->param.ud.qp_num;
        puts("joined");
    }
    rdma_ack_cm_event(event);
    if (type == RDMA_CM_EVENT_MULTICAST_ERROR) {
        if (destination)
            ibv_destroy_ah(destination);
        destination = NULL;
        rdma_leave_multicast(id, (struct sockaddr *)&group);
        usleep(RETRY_MICROSECONDS);
        join();
    }
}

static void print_datagrams(void)
{
    struct ibv_cq *cq;
    struct ibv_wc done;
    void *context;

    require(!ibv_get_cq_event(id->recv_cq_channel, &cq, &context), "ibv_get_cq_event");
    ibv_ack_cq_events(cq, 1);
    /* Before polling, or a datagram that came in between would raise no event. */
    require(!ibv_req_notify_cq(cq, 0), "ibv_req_notify_cq");
    while (ibv_poll_cq(cq, 1, &done) == 1) {
        if (done.status != IBV_WC_SUCCESS)
            errx(1, "receive: %s", ibv_wc_status_str(done.status));
        printf("heard %.*s", (int)(done.byte_len - sizeof(struct ibv_grh)),
               buffers.in[done.wr_id].text);
        post(done.wr_id);
    }
}

/* Returns 0 at the end of the input. */
static int send_line(void)
{
    struct ibv_wc done;

    if (!fgets(buffers.out, sizeof(buffers.out), stdin))
        return 0;
    require(!rdma_post_ud_send(id, NULL, buffers.out, strlen(buffers.out), region, 0, destination,
                               destination_qpn), "rdma_post_ud_send");
    require(rdma_get_send_comp(id, &done) == 1, "rdma_get_send_comp");
    if (done.status != IBV_WC_SUCCESS)
        errx(1, "send: %s", ibv_wc_status_str(done.status));
    return 1;
}

int main(int count, char **arguments)
{
    if (count != 3)
        errx(2, "usage: chat LOCAL_ADDRESS GROUP");
    /* poll cannot see a line that waits in a buffer. */
    setvbuf(stdin, NULL, _IONBF, 0);
    setvbuf(stdout, NULL, _IOLBF, 0);
    group = parse(arguments[2]);
    open_port(parse(arguments[1]));
    join();
    for (;;) {
        struct pollfd ready[] = {
            { .fd = id->channel->fd, .events = POLLIN },
            { .fd = id->recv_cq_channel->fd, .events = POLLIN },
            { .fd = destination ? STDIN_FILENO : -1, .events = POLLIN },
        };

        require(poll(ready, 3, -1) > 0, "poll");
        if (ready[0].revents)
            follow_membership();
        else if (ready[1].revents)
            print_datagrams();
        else if (!send_line())
            return 0;
    }
}
