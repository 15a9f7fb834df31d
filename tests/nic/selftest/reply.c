/*
 * One thread sends a word to another process, and a second reuses it once that process has replied.
 * Nothing else orders the two, so ThreadSanitizer objects unless the model shows it the reply.
 */
#include <pthread.h>
#include <sys/wait.h>
#include <unistd.h>

#include "tests/nic/selftest/rig.h"

enum {
    QUESTION = 0,
    REPLY = 8
};

static struct twin peer;

static void *ask(void *unused)
{
    NEED(!post(&a, NULL,
               (struct work){0, IBV_SEND_INLINE, QUESTION, .bytes = 8, .rkey = peer.strict,
                             .remote_address = peer.address + 8UL * QUESTION}));
    return unused;
}

static int reply(bool message, bool relaxed)
{
    char end;

    rig_await(&a.words[QUESTION], 1);
    a.words[REPLY] = 1;
    NEED(!outcome((struct work){message ? IBV_WR_SEND : IBV_WR_RDMA_WRITE, .local = REPLY,
                                .bytes = 8, .rkey = relaxed ? peer.relaxed : peer.strict,
                                .remote_address = peer.address + 8UL * REPLY}));
    return (int)read(peer.fd, &end, 1);
}

static void reuse_after_reply(bool message)
{
    pthread_t asker;

    a.words[QUESTION] = 1;
    NEED(!post_receive(&a, REPLY, 8) && !pthread_create(&asker, NULL, ask, NULL));
    if (message)
        NEED(!completion(&a).status);
    else
        rig_await(&a.words[REPLY], 1);
    *(volatile uint64_t *)&a.words[QUESTION] = 2;
    pthread_join(asker, NULL);
}

int main(int argc, char **argv)
{
    int status;

    NEED(argc == 2);
    bool message = strcmp(argv[1], "message") == 0;
    peer = twin_fork("");
    if (!peer.child)
        _exit(reply(message, strcmp(argv[1], "relaxed") == 0));
    reuse_after_reply(message);
    close(peer.fd);
    NEED(waitpid(peer.child, &status, 0) == peer.child);
    end_close(&a);
    return status != 0;
}
