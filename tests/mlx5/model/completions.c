/* The adapter's side of a CQ: entries, overruns and events. */
#include "model.h"

/* A CQ is full by the consumer index in its doorbell record, which may lag behind what has been
 * polled. */
static bool has_room(struct cq *cq)
{
	if (((cq->produced - be32toh(PEEK(cq->record[0]))) & INDEX_MASK) < cq->size)
		return true;
	counters.overruns++;
	if (cq->flags & IB_UVERBS_CQ_FLAGS_IGNORE_OVERRUN)
		return true;
	violation("a CQ of %u entries overran", cq->size);
	cq->broken = true;
	cq->async_sent += raise_async(cq->base.context, cq->user, IBV_EVENT_CQ_ERR);
	return false;
}

/* The last byte has the owner bit, which says on which lap the entry was written, so it goes last.
 */
void complete(struct cq *cq, const struct qp *qp, struct mlx5_cqe64 *entry, uint8_t opcode,
	      bool solicited)
{
	if (cq->broken || !has_room(cq))
		return;
	struct mlx5_cqe64 *slot = &cq->ring[cq->produced & (cq->size - 1)];
	uint8_t owner = (uint8_t)(opcode << 4 | ((cq->produced++ & cq->size) ? 1 : 0));
	entry->srqn_uidx = htobe32(qp->user_index);
	entry->sop_drop_qpn |= htobe32(qp->number);
	memcpy(slot, entry, offsetof(struct mlx5_cqe64, op_own));
	if (solicited)
		cq->solicited_at = cq->produced;
	__atomic_store_n(&slot->op_own, owner, __ATOMIC_RELEASE);
}

/* What a failed completion does not define is filled with junk. */
void fail(struct qp *qp, bool sending, uint16_t index, uint8_t syndrome)
{
	union {
		struct mlx5_cqe64 any;
		struct mlx5_err_cqe error;
	} entry;
	memset(&entry, 0x5a, sizeof entry);
	entry.error.syndrome = syndrome;
	entry.error.s_wqe_opcode_qpn = 0;
	entry.error.wqe_counter = htobe16(index);
	complete(sending ? qp->send_cq : qp->recv_cq, qp, &entry.any,
		 sending ? MLX5_CQE_REQ_ERR : MLX5_CQE_RESP_ERR, true);
}

/* An arm request carries the consumer index, so entries that are already there fire too. */
bool notify(struct cq *cq)
{
	if (PEEK(cq->record[1]) != ARM_TAKEN) {
		uint32_t request =
			be32toh(__atomic_exchange_n(&cq->record[1], ARM_TAKEN, __ATOMIC_ACQ_REL));
		/* The sequence number counts the events that were taken. An old one asks again for
		 * an event that has fired. */
		if ((request >> 28 & 3) == (cq->events_sent & 3)) {
			cq->armed = true;
			cq->armed_at = request;
			cq->solicited_only = request & MLX5_CQ_DB_REQ_NOT_SOL;
		}
	}
	uint32_t news = ((cq->solicited_only ? cq->solicited_at : cq->produced) - cq->armed_at) &
			INDEX_MASK;
	if (!cq->armed || !news || news > INDEX_MASK / 2 ||
	    !events_send(cq->channel, &cq->user, sizeof cq->user)) {
		return false;
	}
	cq->armed = false;
	cq->events_sent++;
	counters.cq_events++;
	return true;
}
