#include "ctrl/protocol/handshake.h"

#include <errno.h>
#include <string.h>
#include <time.h>
#include <unistd.h>

#define MILLISECOND (GDA_SECOND / 1000)

struct hello hello_from(enum role role, int index)
{
    struct hello hello = {PROTOCOL_VERSION, role, index, .pid = getpid()};

    gethostname(hello.host, sizeof hello.host - 1);
    return hello;
}

static gda_status read_answer(struct link *link, const char *where, uint64_t deadline,
                              struct welcome *welcome)
{
    struct message answer;

    if (!link_await(link, deadline, &answer)) {
        if (link_state(link) == LINK_REFUSED)
            return GDA_FAIL(GDA_ERR_UNREACHABLE,
                            "whatever listens at %s does not have this key: it is another job, or "
                            "the ranks' keys differ",
                            where);
        return GDA_FAIL(GDA_PENDING, "no answer from %s", where);
    }
    if (answer.type == MSG_WELCOME && answer.size == sizeof *welcome) {
        memcpy(welcome, answer.body, sizeof *welcome);
        welcome->keeper[sizeof welcome->keeper - 1] = '\0';
        return GDA_OK;
    }
    const struct failure *failure = (const struct failure *)answer.body;
    if (answer.type == MSG_REFUSED && answer.size >= sizeof *failure && failure->status != GDA_OK)
        return GDA_FAIL((gda_status)failure->status, "%s", answer.body + sizeof *failure);
    return GDA_FAIL(GDA_ERR_MISMATCH, "the service at %s speaks another protocol", where);
}

gda_status dial(const struct ticket *ticket, const struct hello *hello, uint64_t deadline,
                struct link **opened, struct welcome *welcome)
{
    char where[ADDRESS_TEXT];

    GDA_TRY(link_prepare());
    address_text(&ticket->address, where);
    int fd = net_connect(&ticket->address, deadline);
    if (fd < 0) {
        bool hopeless = errno == EMFILE || errno == EACCES || errno == EPERM;
        gda_fail_errno("cannot connect to %s", where);
        return hopeless ? GDA_ERR_SYSTEM : GDA_PENDING;
    }
    struct link *link = link_open(fd, &ticket->key, false);
    if (!link)
        return gda_out_of_memory();
    link_send(link, MSG_HELLO, hello, sizeof *hello, NULL, 0);
    gda_status status = read_answer(link, where, deadline, welcome);
    if (status == GDA_OK)
        *opened = link;
    else
        link_close(link);
    return status;
}

bool dial_pause(uint64_t *nap, uint64_t deadline)
{
    *nap = *nap < 100 * MILLISECOND ? *nap + *nap / 2 + MILLISECOND / 2 : *nap;
    if (gda_deadline(2 * *nap) >= deadline)
        return false;
    nanosleep(&(struct timespec){.tv_nsec = (long)*nap}, NULL);
    return true;
}

struct pulse pulse_start(uint64_t liveness)
{
    return (struct pulse){.liveness = liveness, .last_look = gda_now()};
}

bool pulse_is_due(struct pulse *pulse)
{
    if (gda_now() < pulse->next_beat)
        return false;
    pulse->next_beat = gda_deadline(beat_period(pulse->liveness));
    return true;
}

bool pulse_has_stopped(struct pulse *pulse, struct link *link)
{
    uint64_t passed = time_awake(&pulse->last_look, pulse->liveness);

    pulse->silence = link_heard(link) ? 0 : pulse->silence + passed;
    return pulse->silence > longest_silence(pulse->liveness);
}

int pulse_poll_ms(const struct pulse *pulse)
{
    uint64_t half = beat_period(pulse->liveness) / 2 / MILLISECOND;

    return half < 100 ? (int)half + 1 : 100;
}
