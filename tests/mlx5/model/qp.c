/* The kernel's side of QPs and their multicast attachments. */
#include "model.h"

struct set qps;
struct attachment *attachment_chains[1 << 16];

int create_qp(struct call *c)
{
	static uint32_t made;
	struct mlx5_ib_create_qp r = INPUT(c, UVERBS_ATTR_UHW_IN, struct mlx5_ib_create_qp);
	uint32_t flags = (uint32_t)value(c, UVERBS_ATTR_CREATE_QP_FLAGS, 0),
		 known = IB_UVERBS_QP_CREATE_SQ_SIG_ALL |
			 IB_UVERBS_QP_CREATE_BLOCK_MULTICAST_LOOPBACK;
	if (value(c, UVERBS_ATTR_CREATE_QP_TYPE, 0) != IB_UVERBS_QPT_UD || flags & ~known ||
	    r.flags & MLX5_QP_FLAG_SIGNATURE || attribute(c, UVERBS_ATTR_CREATE_QP_SRQ_HANDLE) ||
	    attribute(c, UVERBS_ATTR_CREATE_QP_SOURCE_QPN)) {
		return EOPNOTSUPP;
	}
	struct qp new = {
		.pd = find(c->context, PD, value(c, UVERBS_ATTR_CREATE_QP_PD_HANDLE, 0)),
		.send_cq = find(c->context, CQ, value(c, UVERBS_ATTR_CREATE_QP_SEND_CQ_HANDLE, 0)),
		.recv_cq = find(c->context, CQ, value(c, UVERBS_ATTR_CREATE_QP_RECV_CQ_HANDLE, 0)),
		.uar = (r.flags & MLX5_QP_FLAG_UAR_PAGE_INDEX)
			       ? find(c->context, UAR, r.bfreg_index)
			       : NULL,
		.cap = INPUT(c, UVERBS_ATTR_CREATE_QP_CAP, struct ib_uverbs_qp_cap),
		/* One buffer holds the receive ring, then the send ring. */
		.rq = (void *)r.buf_addr,
		.rq_size = r.rq_wqe_count,
		.rq_shift = r.rq_wqe_shift,
		.sq = (uint8_t *)r.buf_addr + ((size_t)r.rq_wqe_count << r.rq_wqe_shift),
		.sq_blocks = r.sq_wqe_count,
		.record = (void *)r.db_addr,
		.user_index = r.uidx,
		.user = value(c, UVERBS_ATTR_CREATE_QP_USER_HANDLE, 0),
		.number = 0x100 + made++,
		.port = c->context->port,
		.block_loopback = flags & IB_UVERBS_QP_CREATE_BLOCK_MULTICAST_LOOPBACK,
	};
	if (!new.pd || !new.send_cq || !new.recv_cq || !new.uar || !power_of_two(new.rq_size) ||
	    !power_of_two(new.sq_blocks) || new.rq_size > MAX_WR || new.sq_blocks > MAX_WR) {
		return EINVAL;
	}
	if (pin(r.buf_addr, (uint64_t)(new.sq - new.rq) + new.sq_blocks * BLOCK, true))
		return EFAULT;
	struct qp *qp = create(c, QP, sizeof *qp);
	new.base = qp->base;
	*qp = new;
	qp->pd->users++;
	qp->send_cq->base.users++;
	qp->recv_cq->base.users++;
	qp->uar->base.users++;
	set_add(&qps, qp);
	attribute(c, UVERBS_ATTR_CREATE_QP_HANDLE)->data = qp->base.handle;
	output(c, UVERBS_ATTR_CREATE_QP_RESP_CAP, &qp->cap, sizeof qp->cap);
	OUTPUT(c, UVERBS_ATTR_CREATE_QP_RESP_QP_NUM, uint32_t, qp->number);
	OUTPUT(c, UVERBS_ATTR_UHW_OUT, struct mlx5_ib_create_qp_resp, .bfreg_index = r.bfreg_index);
	return 0;
}

/* The attributes that a UD transition needs, and those that it may have besides. */
static bool legal(enum ibv_qp_state from, enum ibv_qp_state to, uint32_t mask)
{
	uint32_t needed = 0, allowed = 0, keys = IBV_QP_PKEY_INDEX | IBV_QP_QKEY;
	if (from == IBV_QPS_RESET && to == IBV_QPS_INIT) {
		needed = keys | IBV_QP_PORT;
	} else if (from == IBV_QPS_INIT && (to == IBV_QPS_INIT || to == IBV_QPS_RTR)) {
		allowed = to == IBV_QPS_INIT ? keys | IBV_QP_PORT : keys;
	} else if (to == IBV_QPS_RTS &&
		   (from == IBV_QPS_RTR || from == IBV_QPS_RTS || from == IBV_QPS_SQE)) {
		needed = from == IBV_QPS_RTR ? IBV_QP_SQ_PSN : 0;
		allowed = IBV_QP_CUR_STATE | IBV_QP_QKEY;
	} else if (to != IBV_QPS_RESET && (to != IBV_QPS_ERR || from == IBV_QPS_RESET)) {
		return false;
	}
	return (mask & needed) == needed && !(mask & ~(needed | allowed | IBV_QP_STATE));
}

int modify_qp(struct call *c)
{
	struct ib_uverbs_modify_qp r = INPUT(c, UVERBS_ATTR_CORE_IN, struct ib_uverbs_modify_qp);
	struct qp *qp = find(c->context, QP, r.qp_handle);
	if (!qp)
		return EINVAL;
	enum ibv_qp_state to = (r.attr_mask & IBV_QP_STATE) ? r.qp_state : qp->state;
	if (!legal(qp->state, to, r.attr_mask) || (r.attr_mask & IBV_QP_PORT && r.port_num != 1) ||
	    (r.attr_mask & IBV_QP_PKEY_INDEX && r.pkey_index)) {
		return EINVAL;
	}
	if (r.attr_mask & IBV_QP_QKEY)
		qp->qkey = r.qkey;
	if (to == IBV_QPS_RESET)
		qp->rq_done = qp->sq_rung = qp->sq_done = 0;
	qp->state = to;
	return 0;
}

int query_qp(struct call *c)
{
	struct qp *qp = find(c->context, QP,
			     INPUT(c, UVERBS_ATTR_CORE_IN, struct ib_uverbs_query_qp).qp_handle);
	if (!qp)
		return EINVAL;
	OUTPUT(c, UVERBS_ATTR_CORE_OUT, struct ib_uverbs_query_qp_resp, .qp_state = qp->state,
	       .cur_qp_state = qp->state, .qkey = qp->qkey, .port_num = 1,
	       .max_recv_wr = qp->rq_size, .max_recv_sge = (1u << qp->rq_shift) / SEGMENT);
	return 0;
}

int destroy_qp(struct call *c)
{
	struct qp *qp = find(c->context, QP, value(c, UVERBS_ATTR_DESTROY_QP_HANDLE, 0));
	if (!qp)
		return ENOENT;
	if (qp->base.users)
		return EBUSY;
	OUTPUT(c, UVERBS_ATTR_DESTROY_QP_RESP, struct ib_uverbs_destroy_qp_resp,
	       qp->async_sent - events_take_back(c->context->async, qp->user));
	qp->pd->users--;
	qp->send_cq->base.users--;
	qp->recv_cq->base.users--;
	qp->uar->base.users--;
	if (stream.egress == qp)
		stream.egress = NULL;
	set_remove(&qps, qp);
	return destroy(qp);
}

/* Reads either request, which have one layout, into `wanted`, and returns its like if that exists.
 */
static struct attachment *attachment(struct call *c, struct attachment *wanted)
{
	struct ib_uverbs_attach_mcast r =
		INPUT(c, UVERBS_ATTR_CORE_IN, struct ib_uverbs_attach_mcast);
	*wanted = (struct attachment){ .qp = find(c->context, QP, r.qp_handle), .lid = r.mlid };
	memcpy(&wanted->gid, r.gid, 16);
	EACH_OF(attachment, a, &wanted->gid) {
		if (a->qp == wanted->qp && a->lid == wanted->lid)
			return a;
	}
	return NULL;
}

int attach_mcast(struct call *c)
{
	struct attachment wanted;
	if (attachment(c, &wanted))
		return 0;
	uint8_t *gid = wanted.gid.raw;
	bool multicast = gid[0] == 0xff || (gid[10] == 0xff && gid[12] >> 4 == 0xe);
	if (!wanted.qp || !multicast ||
	    (is_ib(wanted.qp->port) && (wanted.lid < FIRST_MLID || wanted.lid == 0xffff))) {
		return EINVAL;
	}
	struct attachment *a = memcpy(malloc(sizeof wanted), &wanted, sizeof wanted);
	CHAIN(attachment, a);
	a->qp->base.users++;
	return 0;
}

int detach_mcast(struct call *c)
{
	struct attachment wanted, *a = attachment(c, &wanted);
	if (!a)
		return EINVAL;
	UNCHAIN(attachment, a);
	a->qp->base.users--;
	free(a);
	return 0;
}
