/*
 * One exchange among many ranks, each with a TLS connection of its own and a record as large as the
 * dataplane's peer info. Prints the time and the service's memory, and checks every byte that
 * arrives. Usage: job-scale RANKS
 */
#include <poll.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/prctl.h>
#include <sys/resource.h>
#include <sys/wait.h>
#include <unistd.h>

#include "ctrl/protocol/messages.h"
#include "ctrl/server/service.h"
#include "dataplane/bootstrap/bootstrap.h"
#include "tests/support/suite.h"

#define TIMEOUT (250 * GDA_SECOND)

static const size_t record_bytes = sizeof(struct gda_peer_info);

static bool call_all(const struct credentials *credentials, int ranks,
                     struct connection **connections, const char *records)
{
    uint64_t deadline = gda_deadline(TIMEOUT);
    size_t bytes = (size_t)ranks * record_bytes;
    struct message answer;
    struct welcome welcome;

    for (int rank = 0; rank < ranks; rank++) {
        struct service_hello hello = hello_from(ROLE_RANK, rank);
        struct gather gather = {FIRST_GROUP, TIMEOUT, 0, rank, ranks, .kind = GATHER_ALL};
        hello.size = ranks;
        if (service_connect(credentials, &hello, deadline, &connections[rank], &welcome) != GDA_OK)
            return false;
        connection_send(connections[rank], MSG_GATHER, &gather, sizeof gather,
                        records + rank * record_bytes, record_bytes);
    }
    /* One by one, so the service has to hold the answer for all the others meanwhile. */
    for (int rank = 0; rank < ranks; rank++) {
        if (!connection_await(connections[rank], deadline, &answer) ||
            answer.type != MSG_GATHERED || answer.size != sizeof(struct gathered) + bytes ||
            memcmp(answer.body + sizeof(struct gathered), records, bytes) != 0) {
            gda_fail(GDA_ERR_MISMATCH, "rank %d got a wrong answer", rank);
            return false;
        }
        connection_send(connections[rank], MSG_LEAVE, NULL, 0, NULL, 0);
        connection_await(connections[rank], deadline, &answer);
        connection_close(connections[rank]);
    }
    return true;
}

static _Noreturn void be_the_ranks(const struct credentials *credentials, int ranks)
{
    struct connection **connections = calloc((size_t)ranks, sizeof(struct connection *));
    char *records = malloc((size_t)ranks * record_bytes);

    prctl(PR_SET_PDEATHSIG, SIGKILL);
    for (size_t i = 0; records && i < (size_t)ranks * record_bytes; i++)
        records[i] = (char)(i * UINT64_C(0x9e3779b97f4a7c15) >> 56);
    bool right = connections && records && call_all(credentials, ranks, connections, records);
    if (!right)
        fprintf(stderr, "%s\n", gda_last_error());
    _exit(!right);
}

static long peak_kib(void)
{
    struct rusage usage;

    getrusage(RUSAGE_SELF, &usage);
    return usage.ru_maxrss;
}

int main(int argc, char **argv)
{
    struct service_options options = {
        .credentials.address.host = "127.0.0.1",
        .name = "scale",
        .owner = "the test",
        .size = argc == 2 ? (int)strtol(argv[1], NULL, 10) : 0,
        .liveness = TIMEOUT,
    };
    struct service *service = NULL;
    int status = 1;

    if (options.size < 2 || tls_init() != GDA_OK ||
        gda_random(&options.credentials.key, sizeof options.credentials.key) != GDA_OK)
        return 2;
    if (net_reserve((size_t)options.size) != GDA_OK)
        suite_skip(gda_last_error());
    long before = peak_kib();
    uint64_t start = gda_now();
    pid_t child = service_open(&options, &service) == GDA_OK ? fork() : -1;
    if (child == 0)
        be_the_ranks(service_credentials(service), options.size);
    for (unsigned steps = 1; child > 0 && (steps % 16 || waitpid(child, &status, WNOHANG) == 0);
         steps++) {
        gda_fd_wait(service_fd(service), POLLIN, service_is_done(service) ? 0 : UINT64_MAX);
        service_step(service);
    }
    long grown = peak_kib() - before;
    printf("%d ranks, %zu bytes each: %.2f s; the service grew by %ld KiB, %ld KiB for each rank\n",
           options.size, record_bytes, (double)(gda_now() - start) / 1e9, grown,
           grown / options.size);
    service_close(service);
    return status != 0;
}
