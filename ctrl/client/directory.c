/* Publishes a member's records at the job's service, and fetches other members'. */
#include <stdlib.h>
#include <string.h>

#include "ctrl/client/client.h"

struct sent_request {
    struct sent_request *next;
    struct frame *frame;
    unsigned key;
    void *records; /* where the answer goes, until it has come */
    size_t size;
};

gda_status directory_put(void *context, const void *record, size_t bytes, unsigned *key)
{
    struct bootstrap_group *group = context;
    struct sent_request *put = malloc(sizeof *put);

    pthread_mutex_lock(&group->client->lock);
    struct record_request request = {group->header, group->puts ? group->puts->key + 1 : 0,
                                     (uint32_t)bytes};
    struct frame *frame =
        put ? frame_create(MSG_PUT, &request, sizeof request, record, bytes) : NULL;
    if (frame) {
        *put = (struct sent_request){group->puts, frame, .key = request.key};
        group->puts = put;
        *key = request.key;
    } else {
        free(put);
        bootstrap_fail_all(group, gda_out_of_memory());
    }
    gda_status status = group->failure ? gda_fail(group->failure, "%s", group->cause) : GDA_OK;
    if (status == GDA_OK && bytes)
        client_send_frame(group->client, frame);
    pthread_mutex_unlock(&group->client->lock);
    return status;
}

/* One is under way at a time, and none is given up unless the group fails. So an answer needs no
 * number. */
gda_status directory_get(void *context, unsigned key, const int *members, int count, void *records,
                         size_t bytes, uint64_t timeout)
{
    struct bootstrap_group *group = context;
    struct client *client = group->client;

    pthread_mutex_lock(&client->lock);
    struct patience patience = bootstrap_patience(group, timeout);
    struct record_request request = {group->header, key, (uint32_t)bytes};
    struct sent_request get = {
        .frame = frame_create(MSG_GET, &request, sizeof request, members,
                              (size_t)count * sizeof *members),
        .records = records,
        .size = (size_t)count * bytes,
    };
    if (!get.frame)
        bootstrap_fail_all(group, gda_out_of_memory());
    /* Set-up needs every member, and would wait for a record that a departure keeps away. */
    if (group->first_gone && !group->comm)
        bootstrap_fail(group, GDA_ERR_ABORTED, group->first_gone);
    while (get.records && !group->failure) {
        if (!group->get) {
            group->get = &get;
            client_send_frame(client, get.frame);
        }
        gda_cond_wait(&client->changed, &client->lock, patience_next(&patience));
        if (get.records)
            bootstrap_check_patience(group, &patience);
    }
    if (group->get == &get)
        group->get = NULL;
    gda_status status = get.records ? gda_fail(group->failure, "%s", group->cause) : GDA_OK;
    frame_release(get.frame);
    pthread_mutex_unlock(&client->lock);
    return status;
}

void directory_take_answer(struct bootstrap_group *group, const struct message *message)
{
    struct sent_request *get = group->get;

    if (!get || message->size != sizeof(struct gathered) + get->size)
        return;
    memcpy(get->records, message->body + sizeof(struct gathered), get->size);
    get->records = NULL;
    group->get = NULL;
    pthread_cond_broadcast(&group->client->changed);
}

void directory_repeat(struct bootstrap_group *group)
{
    for (const struct sent_request *put = group->puts; put; put = put->next)
        client_send_frame(group->client, put->frame);
    if (group->get)
        client_send_frame(group->client, group->get->frame);
}

void directory_free(struct bootstrap_group *group)
{
    for (struct sent_request *put; (put = group->puts); free(put)) {
        group->puts = put->next;
        frame_release(put->frame);
    }
}
