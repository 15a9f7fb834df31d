/* The firmware commands that make and connect a raw queue through DevX. Unlike verbs, they take
 * queues in memory that the CPU cannot reach. */
#include <string.h>

#include "dataplane/net/rdma/qp.h"

/* A field's first bit and its width. A command is big-endian words, counted from the top bit. */
struct field {
    unsigned at, bits;
};
#define FIELD(at, bits) ((struct field){at, bits})
#define CQ_CONTEXT(at, bits) FIELD(0x80 + (at), bits)
#define QP_CONTEXT(at, bits) FIELD(0xc0 + (at), bits)
#define ADDRESS_PATH(at, bits) QP_CONTEXT(0xc0 + (at), bits)

#define OPCODE FIELD(0, 16)
#define OBJECT_NUMBER FIELD(0x48, 24)
#define STATUS FIELD(0, 8)
#define SYNDROME FIELD(0x20, 32)

/* Offsets have 64 bits, of which these are the low ones. */
#define CQ_RECORD_UMEM_VALID CQ_CONTEXT(0x6, 1)
#define CQ_IGNORE_OVERRUN CQ_CONTEXT(0xe, 1)
#define CQ_RECORD_UMEM CQ_CONTEXT(0x20, 32)
#define CQ_LOG_SIZE CQ_CONTEXT(0x63, 5)
#define CQ_UAR_PAGE CQ_CONTEXT(0x68, 24)
#define CQ_EVENT_QUEUE CQ_CONTEXT(0xa0, 32)
#define CQ_RECORD_OFFSET CQ_CONTEXT(0x1e0, 32)
#define CQ_OFFSET FIELD(0x2a0, 32)
#define CQ_UMEM FIELD(0x2c0, 32)
#define CQ_UMEM_VALID FIELD(0x2e0, 1)

#define QP_STATE QP_CONTEXT(0, 4)
#define QP_MIGRATION QP_CONTEXT(0x13, 2)
#define QP_DOMAIN QP_CONTEXT(0x28, 24)
#define QP_MTU QP_CONTEXT(0x40, 3)
#define QP_LOG_MESSAGE QP_CONTEXT(0x43, 5)
#define QP_LOG_SIZE QP_CONTEXT(0x51, 4)
#define QP_UAR_PAGE QP_CONTEXT(0x68, 24)
#define QP_REMOTE_NUMBER QP_CONTEXT(0xa8, 24)
#define QP_LOG_SENT_READS QP_CONTEXT(0x388, 3)
#define QP_RETRIES QP_CONTEXT(0x38d, 3)
#define QP_RNR_RETRIES QP_CONTEXT(0x390, 3)
#define QP_SEND_PSN QP_CONTEXT(0x3c8, 24)
#define QP_SEND_CQ QP_CONTEXT(0x3e8, 24)
#define QP_LOG_SERVED_READS QP_CONTEXT(0x488, 3)
#define QP_ATOMIC_MODE QP_CONTEXT(0x48c, 4)
#define QP_READ_WRITE_ATOMIC QP_CONTEXT(0x490, 3)
#define QP_RNR_TIMER QP_CONTEXT(0x4a3, 5)
#define QP_RECEIVE_PSN QP_CONTEXT(0x4a8, 24)
#define QP_RECEIVE_CQ QP_CONTEXT(0x4e8, 24)
#define QP_RECORD_OFFSET QP_CONTEXT(0x520, 32)
#define QP_RECEIVE_TYPE QP_CONTEXT(0x565, 3)
#define QP_RECORD_UMEM_VALID QP_CONTEXT(0x683, 1)
#define QP_RECORD_UMEM QP_CONTEXT(0x720, 32)
#define QP_OFFSET FIELD(0x820, 32)
#define QP_UMEM FIELD(0x840, 32)
#define QP_UMEM_VALID FIELD(0x860, 1)

#define PATH_PKEY_INDEX ADDRESS_PATH(0x10, 16)
#define PATH_GLOBAL ADDRESS_PATH(0x28, 1)
#define PATH_LID ADDRESS_PATH(0x30, 16)
#define PATH_ACK_TIMEOUT ADDRESS_PATH(0x40, 5)
#define PATH_GID_INDEX ADDRESS_PATH(0x48, 8)
#define PATH_HOP_LIMIT ADDRESS_PATH(0x58, 8)
#define PATH_TRAFFIC_CLASS ADDRESS_PATH(0x64, 8)
#define PATH_GID ADDRESS_PATH(0x80, 128)
#define PATH_DSCP ADDRESS_PATH(0x10a, 6)
#define PATH_UDP_PORT ADDRESS_PATH(0x110, 16)
#define PATH_PRIORITY ADDRESS_PATH(0x121, 3)
#define PATH_SERVICE_LEVEL ADDRESS_PATH(0x124, 4)
#define PATH_PORT ADDRESS_PATH(0x128, 8)
#define PATH_MAC ADDRESS_PATH(0x130, 48)

enum {
    CREATE_CQ = 0x400,
    CREATE_QP = 0x500,
    RESET_TO_INIT = 0x502,
    INIT_TO_RTR = 0x503,
    RTR_TO_RTS = 0x504,
    QUERY_QP = 0x50b,

    MIGRATED = 3,
    NO_RECEIVE_QUEUE = 3,
    ATOMICS_OF_8_BYTES = 3,
    READY_TO_SEND = 3,
    LOG_LARGEST_MESSAGE = 30,

    LONG_WORDS = 68, /* of a command or an answer that holds a context */
    SHORT_WORDS = 4,
};

static void set(uint32_t *words, struct field field, uint32_t value)
{
    value &= UINT32_MAX >> (32 - field.bits);
    words[field.at / 32] |= htobe32(value << (32 - field.at % 32 - field.bits));
}

static void set_bytes(uint32_t *words, struct field field, const void *bytes)
{
    memcpy((char *)words + field.at / 8, bytes, field.bits / 8);
}

static uint32_t get(const uint32_t *words, struct field field)
{
    return be32toh(words[field.at / 32]) << field.at % 32 >> (32 - field.bits);
}

static uint32_t log_of(uint32_t value)
{
    return 31U - (unsigned)__builtin_clz(value);
}

/* A vendor can look the syndrome up. */
static gda_status refused(const struct rdma_nic *nic, const uint32_t *answer, const char *what)
{
    if (!get(answer, STATUS))
        return rdma_verb_failed(nic, 0, what);
    return GDA_FAIL(GDA_ERR_UNSUPPORTED, "%s cannot %s: firmware status %#x, syndrome %#x",
                    nic->name, what, get(answer, STATUS), get(answer, SYNDROME));
}

static gda_status make_cq(const struct rdma_nic *nic, const struct rdma_devx_layout *layout,
                          struct rdma_queue *queue, uint32_t *number)
{
    uint32_t command[LONG_WORDS] = {0}, answer[SHORT_WORDS] = {0}, events = 0;
    int error = verbs.mlx5dv_devx_query_eqn(nic->context, 0, &events);

    if (error)
        return rdma_verb_failed(nic, error, "name an event queue");
    set(command, OPCODE, CREATE_CQ);
    set(command, CQ_LOG_SIZE, log_of(queue->depth));
    set(command, CQ_IGNORE_OVERRUN, 1);
    set(command, CQ_UAR_PAGE, queue->devx.uar->page_id);
    set(command, CQ_EVENT_QUEUE, events);
    set(command, CQ_UMEM_VALID, 1);
    set(command, CQ_UMEM, layout->umem);
    set(command, CQ_OFFSET, layout->entries);
    set(command, CQ_RECORD_UMEM_VALID, 1);
    set(command, CQ_RECORD_UMEM, layout->umem);
    set(command, CQ_RECORD_OFFSET, layout->cq_record);
    queue->devx.cq =
        verbs.mlx5dv_devx_obj_create(nic->context, command, sizeof command, answer, sizeof answer);
    *number = get(answer, OBJECT_NUMBER);
    return queue->devx.cq ? GDA_OK : refused(nic, answer, "make a DevX completion queue");
}

/* Zeros ask for a reliable connection, and for no results in completion entries. */
gda_status rdma_devx_make(const struct rdma_nic *nic, const struct rdma_devx_layout *layout,
                          struct rdma_queue *queue)
{
    uint32_t command[LONG_WORDS] = {0}, answer[SHORT_WORDS] = {0}, cq = 0;
    struct mlx5dv_pd domain = {0};
    int error =
        verbs.mlx5dv_init_obj(&(struct mlx5dv_obj){.pd = {nic->domain, &domain}}, MLX5DV_OBJ_PD);

    if (error)
        return rdma_verb_failed(nic, error, "name its protection domain");
    GDA_TRY(make_cq(nic, layout, queue, &cq));
    set(command, OPCODE, CREATE_QP);
    set(command, QP_MIGRATION, MIGRATED);
    set(command, QP_DOMAIN, domain.pdn);
    set(command, QP_LOG_SIZE, log_of(queue->depth));
    set(command, QP_UAR_PAGE, queue->devx.uar->page_id);
    set(command, QP_SEND_CQ, cq);
    set(command, QP_RECEIVE_CQ, cq);
    set(command, QP_RECEIVE_TYPE, NO_RECEIVE_QUEUE);
    set(command, QP_UMEM_VALID, 1);
    set(command, QP_UMEM, layout->umem);
    set(command, QP_OFFSET, layout->requests);
    set(command, QP_RECORD_UMEM_VALID, 1);
    set(command, QP_RECORD_UMEM, layout->umem);
    set(command, QP_RECORD_OFFSET, layout->qp_record);
    queue->devx.qp =
        verbs.mlx5dv_devx_obj_create(nic->context, command, sizeof command, answer, sizeof answer);
    queue->number = get(answer, OBJECT_NUMBER);
    return queue->devx.qp ? GDA_OK : refused(nic, answer, "make a DevX queue pair");
}

/* An address handle has the kernel find the next hop's MAC, and libmlx5 choose a UDP port. */
static int set_ethernet(uint32_t *command, const struct rdma_nic *nic, struct ibv_ah_attr address)
{
    struct ibv_ah *handle = verbs.ibv_create_ah(nic->domain, &address);
    struct mlx5dv_ah found = {0};

    if (!handle)
        return errno;
    int error = verbs.mlx5dv_init_obj(&(struct mlx5dv_obj){.ah = {handle, &found}}, MLX5DV_OBJ_AH);
    if (!error) {
        set_bytes(command, PATH_MAC, found.av->rmac);
        set(command, PATH_UDP_PORT, be16toh(found.av->rlid));
        set(command, PATH_DSCP, address.grh.traffic_class >> 2);
        set(command, PATH_PRIORITY, address.sl);
    }
    verbs.ibv_destroy_ah(handle);
    return error;
}

static int set_path(uint32_t *command, const struct rdma_nic *nic, bool ethernet,
                    const struct ibv_ah_attr *address)
{
    set(command, PATH_PORT, address->port_num);
    if (address->is_global) {
        set_bytes(command, PATH_GID, address->grh.dgid.raw);
        set(command, PATH_GID_INDEX, address->grh.sgid_index);
        set(command, PATH_HOP_LIMIT, address->grh.hop_limit);
        set(command, PATH_TRAFFIC_CLASS, address->grh.traffic_class);
    }
    if (ethernet)
        return set_ethernet(command, nic, *address);
    set(command, PATH_GLOBAL, address->is_global);
    set(command, PATH_LID, address->dlid);
    set(command, PATH_SERVICE_LEVEL, address->sl);
    return 0;
}

int rdma_devx_modify(const struct rdma_nic *nic, bool ethernet, const struct rdma_queue *queue,
                     const struct ibv_qp_attr *attributes)
{
    uint32_t command[LONG_WORDS] = {0}, answer[SHORT_WORDS] = {0};
    int error = 0;

    set(command, OBJECT_NUMBER, queue->number);
    if (attributes->qp_state == IBV_QPS_INIT) {
        set(command, OPCODE, RESET_TO_INIT);
        set(command, QP_MIGRATION, MIGRATED);
        set(command, QP_READ_WRITE_ATOMIC, 7);
        set(command, QP_ATOMIC_MODE, ATOMICS_OF_8_BYTES);
        set(command, PATH_PORT, attributes->port_num);
        set(command, PATH_PKEY_INDEX, attributes->pkey_index);
    } else if (attributes->qp_state == IBV_QPS_RTR) {
        set(command, OPCODE, INIT_TO_RTR);
        set(command, QP_MTU, attributes->path_mtu);
        set(command, QP_LOG_MESSAGE, LOG_LARGEST_MESSAGE);
        set(command, QP_REMOTE_NUMBER, attributes->dest_qp_num);
        set(command, QP_RECEIVE_PSN, attributes->rq_psn);
        set(command, QP_RNR_TIMER, attributes->min_rnr_timer);
        set(command, QP_LOG_SERVED_READS, log_of(attributes->max_dest_rd_atomic));
        error = set_path(command, nic, ethernet, &attributes->ah_attr);
    } else {
        set(command, OPCODE, RTR_TO_RTS);
        set(command, QP_SEND_PSN, attributes->sq_psn);
        set(command, QP_RETRIES, attributes->retry_cnt);
        set(command, QP_RNR_RETRIES, attributes->rnr_retry);
        set(command, QP_LOG_SENT_READS, log_of(attributes->max_rd_atomic));
        set(command, PATH_ACK_TIMEOUT, attributes->timeout);
    }
    if (!error)
        error = verbs.mlx5dv_devx_obj_modify(queue->devx.qp, command, sizeof command, answer,
                                             sizeof answer);
    errno = error;
    if (error)
        refused(nic, answer, "connect a DevX queue pair");
    return error;
}

bool rdma_devx_has_stopped(const struct rdma_queue *queue)
{
    uint32_t command[SHORT_WORDS] = {0}, answer[LONG_WORDS] = {0};

    set(command, OPCODE, QUERY_QP);
    set(command, OBJECT_NUMBER, queue->number);
    return verbs.mlx5dv_devx_obj_query(queue->devx.qp, command, sizeof command, answer,
                                       sizeof answer) == 0 &&
           get(answer, QP_STATE) != READY_TO_SEND;
}
