/* Set-up and waits that the model's own tests share. */
#include "tests/nic/selftest/rig.h"

#include <sys/socket.h>
#include <unistd.h>

struct end a, b;
static uint64_t claimed;

void rig_die(const char *what, const char *file, int line)
{
    fprintf(stderr, "%s:%d: failed: %s\n", file, line, what);
    abort();
}

void rig_settings(const char *settings)
{
    char name[64], value[64];

    for (char **variable = environ; *variable;)
        if (sscanf(*variable, "%63[^=]", name) == 1 && strncmp(name, "NIC_MODEL_", 10) == 0) {
            unsetenv(name);
            variable = environ;
        } else {
            variable++;
        }
    setenv("NIC_MODEL_TOLERATE", "1", 1);
    memcpy(name, "NIC_MODEL_", sizeof "NIC_MODEL_");
    while (sscanf(settings, " %50[^=]=%63s", name + 10, value) == 2) {
        setenv(name, value, 1);
        settings = strchr(settings, '=') + 1 + strlen(value);
    }
}

static void *allocate(struct ibv_pd *pd, void *end, size_t bytes, size_t alignment, uint64_t type)
{
    NEED(pd == ((struct end *)end)->parent);
    NEED(type == MLX5DV_RES_TYPE_QP || type == MLX5DV_RES_TYPE_CQ ||
         (type == MLX5DV_RES_TYPE_DBR && bytes == 8));
    void *memory = aligned_alloc(alignment, bytes);
    NEED(memory);
    ((struct end *)end)->buffers++;
    return memset(memory, 0, bytes);
}

static void release(struct ibv_pd *pd, void *end, void *memory, uint64_t type)
{
    NEED(pd && type);
    ((struct end *)end)->buffers--;
    free(memory);
}

static bool open_raw(struct end *end)
{
    end->td = ibv_alloc_td(end->context, &(struct ibv_td_init_attr){0});
    struct ibv_parent_domain_init_attr parent = {
        end->pd,
        end->td,
        IBV_PARENT_DOMAIN_INIT_ATTR_ALLOCATORS | IBV_PARENT_DOMAIN_INIT_ATTR_PD_CONTEXT,
        allocate,
        release,
        end};
    end->parent = end->td ? ibv_alloc_parent_domain(end->context, &parent) : NULL;
    if (!end->parent)
        return false;

    struct ibv_cq_init_attr_ex cq = {
        .cqe = end->cq_entries,
        .comp_mask = IBV_CQ_INIT_ATTR_MASK_PD | IBV_CQ_INIT_ATTR_MASK_FLAGS,
        .flags = end->ignores_overrun ? IBV_CREATE_CQ_ATTR_IGNORE_OVERRUN : 0,
        .parent_domain = end->parent};
    struct mlx5dv_cq_init_attr size = {MLX5DV_CQ_INIT_ATTR_MASK_CQE_SIZE, .cqe_size = 64};
    end->cq = (struct ibv_cq *)mlx5dv_create_cq(end->context, &cq, &size);
    if (!end->cq)
        return false;

    struct ibv_qp_init_attr_ex qp = {
        .send_cq = end->cq,
        .recv_cq = end->cq,
        .cap = {.max_send_wr = DEPTH, .max_send_sge = 1},
        .qp_type = IBV_QPT_RC,
        .comp_mask = IBV_QP_INIT_ATTR_PD | IBV_QP_INIT_ATTR_SEND_OPS_FLAGS,
        .pd = end->parent,
        .send_ops_flags = IBV_QP_EX_WITH_RDMA_WRITE | IBV_QP_EX_WITH_ATOMIC_FETCH_AND_ADD};
    struct mlx5dv_qp_init_attr flags = {
        .comp_mask = MLX5DV_QP_INIT_ATTR_MASK_QP_CREATE_FLAGS,
        .create_flags = end->scatters ? 0 : MLX5DV_QP_CREATE_DISABLE_SCATTER_TO_CQE};
    end->qp = mlx5dv_create_qp(end->context, &qp, &flags);
    struct mlx5dv_obj objects = {.qp = {end->qp, &end->sq}, .cq = {end->cq, &end->entries}};
    return end->qp && mlx5dv_init_obj(&objects, MLX5DV_OBJ_QP | MLX5DV_OBJ_CQ) == 0;
}

static bool open_posted(struct end *end)
{
    end->channel = end->notifies ? ibv_create_comp_channel(end->context) : NULL;
    end->cq = ibv_create_cq(end->context, end->cq_entries, end, end->channel, 0);
    struct ibv_qp_init_attr qp = {
        .send_cq = end->cq, .recv_cq = end->cq, .cap = {DEPTH, 4, 2, 2, 60}, .qp_type = IBV_QPT_RC};
    end->qp = end->cq ? ibv_create_qp(end->pd, &qp) : NULL;
    return end->qp;
}

bool end_open(struct end *end)
{
    struct ibv_device **devices = ibv_get_device_list(NULL);

    if (!devices)
        return false;
    end->context = ibv_open_device(devices[end->nic]);
    ibv_free_device_list(devices);
    end->pd = end->context ? ibv_alloc_pd(end->context) : NULL;
    end->cq_entries = end->cq_entries ? end->cq_entries : 2 * DEPTH - 1;
    if (!end->pd || !(end->raw ? open_raw(end) : open_posted(end)))
        return false;
    end->words = calloc(WORDS, 8);
    end->strict = ibv_reg_mr(end->pd, end->words, WORDS * 8, ALL_ACCESS);
    end->relaxed =
        ibv_reg_mr(end->pd, end->words, WORDS * 8, ALL_ACCESS | IBV_ACCESS_RELAXED_ORDERING);
    return end->strict && end->relaxed;
}

void end_close(struct end *end)
{
#define RELEASE(call, object) NEED(!(object) || call(object) == 0)
    RELEASE(ibv_destroy_qp, end->qp);
    RELEASE(ibv_destroy_cq, end->cq);
    RELEASE(ibv_destroy_comp_channel, end->channel);
    RELEASE(ibv_dereg_mr, end->strict);
    RELEASE(ibv_dereg_mr, end->relaxed);
    RELEASE(ibv_dealloc_pd, end->parent);
    RELEASE(ibv_dealloc_td, end->td);
    RELEASE(ibv_dealloc_pd, end->pd);
    RELEASE(ibv_close_device, end->context);
    NEED(end->buffers == 0);
    free(end->words);
    *end = (struct end){0};
}

static struct ibv_gid_entry last_gid(const struct end *end)
{
    struct ibv_gid_entry table[8];
    ssize_t count = ibv_query_gid_table(end->context, table, 8, 0);

    NEED(count > 0);
    return table[count - 1];
}

struct ibv_qp_attr end_route(const struct end *end, const struct end *peer)
{
    struct ibv_port_attr here, there;

    NEED(!ibv_query_port(end->context, 1, &here) && !ibv_query_port(peer->context, 1, &there));
    return (struct ibv_qp_attr){.path_mtu = here.active_mtu < there.active_mtu ? here.active_mtu
                                                                               : there.active_mtu,
                                .dest_qp_num = peer->qp->qp_num,
                                .qp_access_flags = ALL_ACCESS,
                                .ah_attr = {.grh = {.dgid = last_gid(peer).gid,
                                                    .sgid_index = last_gid(end).gid_index,
                                                    .hop_limit = 255},
                                            .dlid = there.lid,
                                            .is_global = here.link_layer == IBV_LINK_LAYER_ETHERNET,
                                            .port_num = 1},
                                .max_rd_atomic = 16,
                                .max_dest_rd_atomic = 16,
                                .min_rnr_timer = 12,
                                .port_num = 1,
                                .timeout = 20,
                                .retry_cnt = 7,
                                .rnr_retry = 7};
}

int end_step(struct end *end, struct ibv_qp_attr attr, enum ibv_qp_state state)
{
    static const int masks[IBV_QPS_UNKNOWN] = {
        [IBV_QPS_INIT] = IBV_QP_PKEY_INDEX | IBV_QP_PORT | IBV_QP_ACCESS_FLAGS,
        [IBV_QPS_RTR] = IBV_QP_AV | IBV_QP_PATH_MTU | IBV_QP_DEST_QPN | IBV_QP_RQ_PSN |
                        IBV_QP_MAX_DEST_RD_ATOMIC | IBV_QP_MIN_RNR_TIMER,
        [IBV_QPS_RTS] = IBV_QP_TIMEOUT | IBV_QP_RETRY_CNT | IBV_QP_RNR_RETRY | IBV_QP_SQ_PSN |
                        IBV_QP_MAX_QP_RD_ATOMIC};

    attr.qp_state = state;
    return ibv_modify_qp(end->qp, &attr, IBV_QP_STATE | masks[state]);
}

int end_connect(struct end *end, struct ibv_qp_attr attr)
{
    int error = 0;

    for (int state = IBV_QPS_INIT; !error && state <= IBV_QPS_RTS; state++)
        error = end_step(end, attr, state);
    return error;
}

void pair_open(const char *settings, struct end first)
{
    rig_settings(settings);
    a = first;
    b = (struct end){.nic = 1};
    NEED(end_open(&a) && end_open(&b));
}

void pair_connect(const char *settings, struct end first)
{
    pair_open(settings, first);
    NEED(!end_connect(&a, end_route(&a, &b)) && !end_connect(&b, end_route(&b, &a)));
}

void pair_close(void)
{
    end_close(&a);
    end_close(&b);
    CU_ASSERT_EQUAL(nic_model_counts().live, 0);
    CU_ASSERT_EQUAL(nic_model_counts().violations, claimed);
    claimed = nic_model_counts().violations;
}

struct twin twin_fork(const char *settings)
{
    int fds[2];

    rig_settings(settings);
    NEED(!socketpair(AF_UNIX, SOCK_STREAM, 0, fds));
    pid_t child = fork();
    close(fds[!child]);
    NEED(child >= 0 && end_open(&a));

    int fd = fds[!!child];
    struct twin twin = {0, 0, a.qp->qp_num, a.strict->rkey, a.relaxed->rkey, (uintptr_t)a.words};
    struct ibv_qp_attr route = end_route(&a, &a);
    NEED(write(fd, &twin, sizeof twin) == sizeof twin &&
         read(fd, &twin, sizeof twin) == sizeof twin);
    route.dest_qp_num = twin.number;
    NEED(!end_connect(&a, route));
    twin.child = child;
    twin.fd = fd;
    return twin;
}

void rig_wait(unsigned *sleeps)
{
    NEED(++*sleeps < 500000);
    usleep(*sleeps < 1000 ? 1 : 100);
}

uint64_t rig_await(const uint64_t *word, uint64_t at_least)
{
    uint64_t value;

    for (unsigned sleeps = 0; (value = __atomic_load_n(word, __ATOMIC_ACQUIRE)) < at_least;)
        rig_wait(&sleeps);
    return value;
}

bool violated(const char *text)
{
    struct nic_model_counts counts;

    for (unsigned sleeps = 0; (counts = nic_model_counts()).violations == claimed;)
        rig_wait(&sleeps);
    return ++claimed == counts.violations && strstr(counts.last_violation, text);
}

int post(struct end *from, const struct end *to, struct work work)
{
    struct ibv_sge local = {work.local_address ? work.local_address
                                               : (uintptr_t)(from->words + work.local),
                            work.bytes, work.lkey ? work.lkey : from->strict->lkey};
    uint64_t remote =
        work.remote_address ? work.remote_address : (uintptr_t)(to->words + work.remote);
    uint32_t rkey = work.rkey ? work.rkey : (work.relaxed ? to->relaxed : to->strict)->rkey;
    struct ibv_send_wr *bad, wr = {.wr_id = from->filled,
                                   .sg_list = &local,
                                   .num_sge = 1,
                                   .opcode = work.opcode,
                                   .send_flags = work.flags,
                                   .imm_data = work.operand,
                                   .wr.rdma = {remote, rkey}};

    if (work.opcode == IBV_WR_ATOMIC_FETCH_AND_ADD || work.opcode == IBV_WR_ATOMIC_CMP_AND_SWP) {
        wr.wr.atomic.compare_add = work.operand;
        wr.wr.atomic.swap = work.operand + 1;
        wr.wr.atomic.rkey = rkey;
    }
    int error = ibv_post_send(from->qp, &wr, &bad);
    NEED(!error || bad == &wr);
    from->filled += !error;
    return error;
}

/* In two pieces, with a word's gap after the first word. */
int post_receive(struct end *end, size_t word, uint32_t bytes)
{
    struct ibv_sge list[] = {{(uintptr_t)(end->words + word), 8, end->strict->lkey},
                             {(uintptr_t)(end->words + word + 2), bytes - 8, end->strict->lkey}};
    struct ibv_recv_wr *bad, wr = {.wr_id = word, .sg_list = list, .num_sge = 2};

    return ibv_post_recv(end->qp, &wr, &bad);
}

struct ibv_wc completion(struct end *end)
{
    struct ibv_wc wc = {0};

    for (unsigned sleeps = 0; ibv_poll_cq(end->cq, 1, &wc) == 0;)
        rig_wait(&sleeps);
    return wc;
}

enum ibv_wc_status outcome(struct work work)
{
    work.flags |= IBV_SEND_SIGNALED;
    NEED(post(&a, &b, work) == 0);
    return completion(&a).status;
}
