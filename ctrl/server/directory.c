/* The records that a group's members have published, for those that ask for them later. */
#include <stdlib.h>
#include <string.h>

#include "ctrl/server/groups.h"

struct published_record {
    struct published_record *next;
    uint32_t key, bytes;
    char data[];
};

static gda_status put(struct group_member *member, const struct record_request *request)
{
    struct published_record *record = malloc(sizeof *record + request->bytes);

    if (!record)
        return gda_fail(GDA_ERR_NO_MEMORY, "the job's service has run out of memory");
    *record = (struct published_record){member->records, request->key, request->bytes};
    memcpy(record->data, request + 1, request->bytes);
    member->records = record;
    return GDA_OK;
}

static gda_status get(struct service *service, const struct service_group *group,
                      const struct record_request *request, size_t count)
{
    const int32_t *members = (const int32_t *)(request + 1);
    struct gathered head = {.group = group->number, .generation = request->header.generation};
    struct frame *reply = frame_create(MSG_GET, &head, sizeof head, NULL, count * request->bytes);

    if (!reply)
        return gda_fail(GDA_ERR_NO_MEMORY, "the job's service cannot hold %zu times %u bytes",
                        count, request->bytes);
    for (size_t i = 0; i < count; i++) {
        const struct published_record *record =
            members[i] >= 0 && members[i] < group->size ? group->members[members[i]].records : NULL;
        while (record && (record->key != request->key || record->bytes != request->bytes))
            record = record->next;
        if (record)
            memcpy(reply->body + sizeof head + i * record->bytes, record->data, record->bytes);
    }
    session_send_frame(service, group->members[request->header.member].entry->session, reply);
    frame_release(reply);
    return GDA_OK;
}

gda_status directory_handle(struct service *service, struct service_group *group,
                            const struct message *message)
{
    const struct record_request *request = (const struct record_request *)message->body;
    size_t rest = message->size - sizeof *request;

    if (message->size < sizeof *request || (message->type == MSG_PUT && rest != request->bytes))
        return gda_fail(GDA_ERR_MISMATCH, "rank %d sent a request of the wrong size",
                        request->header.member);
    return message->type == MSG_PUT ? put(&group->members[request->header.member], request)
                                    : get(service, group, request, rest / sizeof(int32_t));
}

void directory_clear(struct service_group *group)
{
    for (struct group_member *member = group->members; member < group->members + group->size;
         member++)
        for (struct published_record *record; (record = member->records); free(record))
            member->records = record->next;
}
