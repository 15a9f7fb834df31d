/* Lists, opens and describes the devices. */
#include <stdlib.h>
#include <sys/mman.h>

#include "tests/nic/nic.h"

#undef ibv_query_port

struct register_page {
    struct register_page *next;
    char *base;
    unsigned taken;
};

static void devices_configure(void)
{
    unsigned fail_call = nic.set.fail_call;

    settings_read(&nic.set, 0);
    if (nic.set.fail_call != fail_call)
        nic_model_fail_call(nic.set.fail_call);
    for (unsigned i = 0; i < MAX_NICS; i++) {
        struct device *device = &nic.devices[i];
        struct ibv_device *verbs = &device->verbs;

        *device = (struct device){.verbs.node_type = IBV_NODE_CA, .index = i};
        settings_read(&device->set, i);
        snprintf(verbs->name, sizeof verbs->name, "mlx5_%u", i);
        snprintf(verbs->dev_name, sizeof verbs->dev_name, "uverbs%u", i);
        snprintf(verbs->ibdev_path, sizeof verbs->ibdev_path, "/nonexistent/mlx5_%u", i);
    }
}

struct ibv_device **ibv_get_device_list(int *num_devices)
{
    struct ibv_device **list = NULL;

    nic_lock();
    if (!LOAD(nic.counts.live))
        devices_configure();
    if (!nic_call_fails()) {
        list = nic_zeroed((nic.set.nics + 1) * sizeof(struct ibv_device *));
        for (unsigned i = 0; i < nic.set.nics; i++)
            list[i] = &nic.devices[i].verbs;
        if (num_devices)
            *num_devices = (int)nic.set.nics;
        object_made(NULL);
    }
    nic_unlock();
    return list;
}

void ibv_free_device_list(struct ibv_device **list)
{
    object_release("a device list", NULL, NULL);
    free(list);
}

const char *ibv_get_device_name(struct ibv_device *device)
{
    return device->name;
}

int ibv_get_device_index(struct ibv_device *device)
{
    return (int)((struct device *)device)->index;
}

__be64 ibv_get_device_guid(struct ibv_device *device)
{
    return htobe64(0x020000fffe000001ULL + ((struct device *)device)->index);
}

int ibv_fork_init(void)
{
    STORE(nic.fork_guarded, true);
    return 0;
}

enum ibv_fork_status ibv_is_fork_initialized(void)
{
    struct settings set;

    settings_read(&set, 0);
    return !set.old_kernel          ? IBV_FORK_UNNEEDED
           : LOAD(nic.fork_guarded) ? IBV_FORK_ENABLED
                                    : IBV_FORK_DISABLED;
}

int ibv_query_device(struct ibv_context *context, struct ibv_device_attr *device_attr)
{
    const struct settings *set = &context_of(context)->device->set;

    if (nic_call_fails())
        return errno;
    *device_attr = (struct ibv_device_attr){
        .fw_ver = "model",
        .node_guid = ibv_get_device_guid(context->device),
        .sys_image_guid = ibv_get_device_guid(context->device),
        .max_mr_size = UINT64_MAX,
        .page_size_cap = ~(uint64_t)(PAGE - 1),
        .vendor_id = set->mlx5 == MLX5_NO ? 0xffffff : 0x02c9,
        .vendor_part_id = set->mlx5 == MLX5_NO ? 0 : 4129,
        .max_qp = MAX_QPS,
        .max_qp_wr = MAX_BLOCKS,
        .device_cap_flags = IBV_DEVICE_RC_RNR_NAK_GEN | IBV_DEVICE_PORT_ACTIVE_EVENT,
        .max_sge = MAX_SEGMENTS,
        .max_sge_rd = MAX_SEGMENTS,
        .max_cq = 1 << 24,
        .max_cqe = (1 << 22) - 1,
        .max_mr = 1 << 24,
        .max_pd = 1 << 23,
        .max_qp_rd_atom = MAX_READS,
        .max_res_rd_atom = MAX_READS * MAX_QPS,
        .max_qp_init_rd_atom = MAX_READS,
        .atomic_cap = set->atomics ? IBV_ATOMIC_HCA : IBV_ATOMIC_NONE,
        .max_pkeys = 1,
        .phys_port_cnt = 1,
    };
    return 0;
}

static int query_port(struct ibv_context *context, uint8_t port, struct ibv_port_attr *attr,
                      size_t bytes)
{
    const struct device *device = context_of(context)->device;
    bool down = LOAD(device->set.down), ib = device->set.link == LINK_IB;
    struct ibv_port_attr facts = {
        .state = down ? IBV_PORT_DOWN : IBV_PORT_ACTIVE,
        .max_mtu = IBV_MTU_4096,
        .active_mtu = device->set.mtu,
        .gid_tbl_len = GID_TABLE,
        .port_cap_flags = ib ? 0 : IBV_PORT_IP_BASED_GIDS,
        .max_msg_sz = device->set.max_message,
        .pkey_tbl_len = device->set.partitions ? 3 : 1,
        .lid = ib ? device->index + 1 : 0,
        .active_width = 2,   /* four lanes */
        .active_speed = 128, /* of 100 Gb/s */
        .phys_state = down ? 3 : 5,
        .link_layer = ib ? IBV_LINK_LAYER_INFINIBAND : IBV_LINK_LAYER_ETHERNET,
        .flags = ib ? 0 : IBV_QPF_GRH_REQUIRED,
    };

    if (nic_call_fails())
        return errno;
    if (port != 1)
        return errno = EINVAL;
    memcpy(attr, &facts, bytes < sizeof facts ? bytes : sizeof facts);
    return 0;
}

/* The exported call fills only the fields that the first release had. */
int ibv_query_port(struct ibv_context *context, uint8_t port_num,
                   struct _compat_ibv_port_attr *port_attr)
{
    return query_port(context, port_num, (struct ibv_port_attr *)port_attr,
                      offsetof(struct ibv_port_attr, port_cap_flags2));
}

/* Each address has a RoCE v1 entry, then a v2 one. */
bool gid_at(const struct device *device, unsigned index, struct ibv_gid_entry *entry)
{
    static const union ibv_gid local = {{0xfe, 0x80}}, ipv6 = {{0x20, 0x01, 0x0d, 0xb8}},
                               ipv4 = {{[10] = 0xff, 0xff, 192, 0, 2}};
    const struct settings *set = &device->set;
    unsigned routed = set->gids == GIDS_HOLES ? 3 + 2 * device->index : 1;
    bool ib = set->link == LINK_IB, in_pod = set->gids == GIDS_POD && index / 2 == 2;

    if (ib ? index > (set->subnet != 0)
           : index > 1 && !in_pod && (index / 2 != routed || set->gids == GIDS_LINK_LOCAL))
        return false;
    *entry = (struct ibv_gid_entry){
        .gid = index < 2 ? local : (set->gids == GIDS_IPV6 ? ipv6 : ipv4),
        .gid_index = index,
        .port_num = 1,
        .gid_type = ib ? IBV_GID_TYPE_IB : IBV_GID_TYPE_ROCE_V1 + index % 2,
        .ndev_ifindex = ib ? 0 : 1,
    };
    entry->gid.raw[15] = device->index + 1;
    if (ib)
        entry->gid.raw[7] = set->subnet;
    if (ib && index)
        memcpy(entry->gid.raw + 4, (uint8_t[]){FLOATING_LID >> 8, device->index}, 2);
    if (in_pod) /* the one address that every network namespace has */
        memcpy(entry->gid.raw + 12, (uint8_t[]){127, 0, 0, 1}, 4);
    return true;
}

static int query_gid(struct ibv_context *context, uint32_t port, uint32_t index,
                     struct ibv_gid_entry *entry)
{
    if (nic_call_fails())
        return errno;
    if (port != 1 || index >= GID_TABLE)
        return errno = EINVAL;
    return gid_at(context_of(context)->device, index, entry) ? 0 : ENODATA;
}

/* A hole reads as zeros here, and as an error below. */
int ibv_query_gid(struct ibv_context *context, uint8_t port_num, int index, union ibv_gid *gid)
{
    struct ibv_gid_entry entry = {0};
    int error = query_gid(context, port_num, index, &entry);

    *gid = entry.gid;
    return error && error != ENODATA ? -1 : 0;
}

int _ibv_query_gid_ex(struct ibv_context *context, uint32_t port_num, uint32_t gid_index,
                      struct ibv_gid_entry *entry, uint32_t flags, size_t entry_size)
{
    if (flags || entry_size != sizeof *entry)
        return EINVAL;
    return query_gid(context, port_num, gid_index, entry);
}

ssize_t _ibv_query_gid_table(struct ibv_context *context, struct ibv_gid_entry *entries,
                             size_t max_entries, uint32_t flags, size_t entry_size)
{
    struct ibv_gid_entry entry;
    size_t count = 0;

    if (nic_call_fails())
        return -errno;
    if (flags || entry_size != sizeof entry)
        return -EINVAL;
    for (unsigned i = 0; i < GID_TABLE; i++) {
        if (!gid_at(context_of(context)->device, i, &entry))
            continue;
        if (count == max_entries)
            return -EINVAL;
        entries[count++] = entry;
    }
    return (ssize_t)count;
}

int ibv_query_pkey(struct ibv_context *context, uint8_t port_num, int index, __be16 *pkey)
{
    static const uint16_t limited[] = {0x7fff, 0x8001, 0x8002};
    bool several = context_of(context)->device->set.partitions;

    if (nic_call_fails() || port_num != 1 || index < 0 || index > (several ? 2 : 0))
        return -1;
    *pkey = htobe16(several ? limited[index] : 0xffff);
    return 0;
}

/* Any one of the model's locks keeps the list of contexts still. */
void link_fail(struct device *device)
{
    if (__atomic_exchange_n(&device->set.down, 1, __ATOMIC_ACQ_REL))
        return;
    for (struct context *context = nic.contexts; context; context = context->next)
        if (context->device == device)
            events_push(&context->events, IBV_EVENT_PORT_ERR, NULL);
}

void nic_model_fail_device(unsigned index)
{
    nic_lock();
    for (struct context *context = nic.contexts; context; context = context->next)
        if (context->device->index == index)
            events_push(&context->events, IBV_EVENT_DEVICE_FATAL, NULL);
    nic_unlock();
}

/* Two doorbells take a page. None is given back while the settings last. */
bool doorbell_reserve(struct device *device)
{
    return !device->set.doorbell_pages ||
           ADD(device->doorbells, 1) <= 2 * device->set.doorbell_pages;
}

/* A register in memory keeps only its last store, so queues that shared one would lose rings. */
uint64_t *register_take(struct context *context)
{
    struct register_page *page = context->pages;

    if (!page || page->taken == 2) {
        char *base = mmap(NULL, PAGE, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
        if (base == MAP_FAILED)
            return NULL;
        page = nic_zeroed(sizeof *page);
        *page = (struct register_page){context->pages, base, 0};
        context->pages = page;
    }
    return (uint64_t *)(page->base + 0x800 + 2 * REGISTER_HALF * page->taken++);
}

static struct ibv_cq_ex *create_cq_ex(struct ibv_context *context, struct ibv_cq_init_attr_ex *attr)
{
    return nic_cq_create(context, attr, 0);
}

static struct ibv_qp *create_qp_ex(struct ibv_context *context, struct ibv_qp_init_attr_ex *attr)
{
    return nic_qp_create(context, attr, true);
}

struct ibv_context *ibv_open_device(struct ibv_device *device)
{
    if (nic_call_fails() || !workers_hold())
        return NULL;
    struct context *context = nic_zeroed(sizeof *context);
    if (!events_open(&context->events)) {
        free(context);
        workers_drop();
        return nic_refuse(EMFILE);
    }
    context->device = (struct device *)device;
    context->verbs = (struct verbs_context){
        .query_port = query_port,
        .alloc_parent_domain = parent_alloc,
        .alloc_td = td_alloc,
        .dealloc_td = td_dealloc,
        .create_cq_ex = create_cq_ex,
        .create_qp_ex = create_qp_ex,
        .sz = sizeof context->verbs,
        .context = {.device = device,
                    .ops = {.poll_cq = cq_poll,
                            .req_notify_cq = cq_arm,
                            .post_send = post_send,
                            .post_recv = post_receive},
                    .cmd_fd = -1,
                    .async_fd = context->events.fd,
                    .num_comp_vectors = 1,
                    .abi_compat = __VERBS_ABI_IS_EXTENDED},
    };
    object_made(NULL);
    nic_lock();
    context->next = nic.contexts;
    nic.contexts = context;
    nic_unlock();
    return &context->verbs.context;
}

int ibv_close_device(struct ibv_context *context)
{
    struct context *self = context_of(context), **link = &nic.contexts;

    if (LOAD(self->users)) {
        object_release("a context", &self->users, NULL);
        return -1;
    }
    nic_lock();
    while (*link != self)
        link = &(*link)->next;
    *link = self->next;
    nic_unlock();
    for (struct register_page *page; (page = self->pages); free(page)) {
        self->pages = page->next;
        munmap(page->base, PAGE);
    }
    events_close(&self->events);
    free(self);
    workers_drop();
    /* Last, since the settings may change as soon as nothing is live. */
    return object_release("a context", NULL, NULL);
}
