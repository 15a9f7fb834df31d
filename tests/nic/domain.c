/* Protection, thread and parent domains, and the memory of queues. */
#include <stdlib.h>

#include "tests/nic/nic.h"

static struct domain *domain_make(struct ibv_context *context)
{
    struct domain *domain = nic_zeroed(sizeof *domain);

    domain->verbs.context = context;
    domain->base = domain;
    object_made(&context_of(context)->users);
    return domain;
}

struct ibv_pd *ibv_alloc_pd(struct ibv_context *context)
{
    return nic_call_fails() ? NULL : &domain_make(context)->verbs;
}

struct ibv_pd *parent_alloc(struct ibv_context *context, struct ibv_parent_domain_init_attr *attr)
{
    unsigned known =
        IBV_PARENT_DOMAIN_INIT_ATTR_ALLOCATORS | IBV_PARENT_DOMAIN_INIT_ATTR_PD_CONTEXT;

    if (nic_call_fails())
        return NULL;
    if (!attr->pd || attr->pd->context != context || (attr->td && attr->td->context != context) ||
        attr->comp_mask & ~known)
        return nic_refuse(nic_misuse(EINVAL, "a parent domain needs domains of its own context"));

    struct domain *domain = domain_make(context);
    domain->base = ((struct domain *)attr->pd)->base;
    domain->parent = *attr;
    if (!(attr->comp_mask & IBV_PARENT_DOMAIN_INIT_ATTR_ALLOCATORS))
        domain->parent.alloc = NULL;
    if (!(attr->comp_mask & IBV_PARENT_DOMAIN_INIT_ATTR_PD_CONTEXT))
        domain->parent.pd_context = NULL;
    ADD(domain->base->users, 1);
    if (attr->td)
        ADD(((struct thread_domain *)attr->td)->users, 1);
    return &domain->verbs;
}

int ibv_dealloc_pd(struct ibv_pd *pd)
{
    struct domain *domain = (struct domain *)pd;

    if (object_release("a protection domain", &domain->users, &context_of(pd->context)->users))
        return errno;
    if (domain->base != domain)
        ADD(domain->base->users, -1);
    if (domain->parent.td)
        ADD(((struct thread_domain *)domain->parent.td)->users, -1);
    free(domain);
    return 0;
}

struct ibv_td *td_alloc(struct ibv_context *context, struct ibv_td_init_attr *attr)
{
    if (nic_call_fails())
        return NULL;
    if (context_of(context)->device->set.mlx5 == MLX5_NO)
        return nic_refuse(EOPNOTSUPP);
    if (attr->comp_mask)
        return nic_refuse(nic_misuse(EINVAL, "a thread domain's comp_mask must be zero"));
    if (!doorbell_reserve(context_of(context)->device))
        return nic_refuse(ENOMEM);

    struct thread_domain *td = nic_zeroed(sizeof *td);
    td->verbs.context = context;
    object_made(&context_of(context)->users);
    return &td->verbs;
}

int td_dealloc(struct ibv_td *td)
{
    if (object_release("a thread domain", &((struct thread_domain *)td)->users,
                       &context_of(td->context)->users))
        return errno;
    free(td);
    return 0;
}

static bool usable(const char *base, size_t bytes, size_t alignment)
{
    if (gpu_holding(base))
        return !nic_misuse(EINVAL, "the allocator gave GPU memory, which the CPU cannot write");
    if ((uintptr_t)base & (alignment - 1))
        return !nic_misuse(EINVAL, "the allocator's memory is not aligned to %zu", alignment);
    if (base[0] || memcmp(base, base + 1, bytes - 1) != 0)
        return !nic_misuse(EINVAL, "the allocator's memory is not zeroed");
    return true;
}

bool buffer_alloc(struct domain *domain, uint64_t type, size_t bytes, struct buffer *buffer)
{
    size_t alignment = type == MLX5DV_RES_TYPE_DBR ? 8 : PAGE;

    bytes = (bytes + alignment - 1) / alignment * alignment;
    if (type == MLX5DV_RES_TYPE_QP)
        alignment = power_of_two((uint32_t)bytes) / 64;
    if (domain && domain->parent.alloc) {
        char *base =
            domain->parent.alloc(&domain->verbs, domain->parent.pd_context, bytes, alignment, type);
        if (!base)
            return false;
        if (base != IBV_ALLOCATOR_USE_DEFAULT) {
            *buffer = (struct buffer){base, type};
            return usable(base, bytes, alignment);
        }
    }
    /* A record gets a cache line to itself. */
    bytes = bytes < 64 ? 64 : bytes;
    *buffer = (struct buffer){aligned_alloc(bytes < PAGE ? 64 : PAGE, bytes), 0};
    return buffer->base && memset(buffer->base, 0, bytes);
}

void buffer_free(struct domain *domain, const struct buffer *buffer)
{
    if (buffer->type)
        domain->parent.free(&domain->verbs, domain->parent.pd_context, buffer->base, buffer->type);
    else
        free(buffer->base);
}
