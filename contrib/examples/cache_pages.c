/*
 * A scheduler on the host moves each request's scattered cache pages from rank 0's GPU to rank 1's,
 * with no kernel of its own, and polls for the moves that have finished. Without a GPU, the caches
 * are in host memory.
 */
#include <stdio.h>
#include <stdlib.h>

#include <gdactl/ctrl.h>

#define PAGE UINT64_C(16384)
#define PAGES 256
#define REQUESTS 8
#define PAGES_EACH (PAGES / REQUESTS)

/* The page tables of the two ends, which a real scheduler would send as a host message. */
static uint64_t page_of(int rank, int request, int nth)
{
    return (uint64_t)(request * PAGES_EACH + nth) * (rank ? 101 : 37) % PAGES;
}

static void check(gda_status status)
{
    if (status != GDA_OK) {
        fprintf(stderr, "cache_pages: %s\n", gda_last_error());
        exit(1);
    }
}

/* A rank is its own peer too, which is how this example fills and reads its cache. */
static void copy_all(gda_comm *comm, gda_window *to, gda_window *from)
{
    gda_host_channel self = {comm, gda_comm_rank(comm), 0};

    check(
        gda_host_put(self, (gda_host_place){to, 0}, (gda_host_place){from, 0}, PAGES * PAGE, NULL));
    check(gda_host_flush(self));
}

static void send_pages(gda_host_channel peer, gda_window *cache)
{
    gda_request moves[REQUESTS];

    for (int request = 0; request < REQUESTS; request++) {
        gda_entry pages[PAGES_EACH];
        for (int nth = 0; nth < PAGES_EACH; nth++)
            pages[nth] = (gda_entry){.to = page_of(1, request, nth) * PAGE,
                                     .from = page_of(0, request, nth) * PAGE,
                                     .bytes = PAGE};
        check(gda_host_put_list(peer, (gda_host_list){cache, cache, pages, PAGES_EACH},
                                (gda_increment){.signal = 0, .by = 1},
                                &(gda_call){.request = &moves[request]}));
    }
    /* Once a request's move has finished, its pages can be given to another. */
    for (int freed = 0; freed < REQUESTS;) {
        gda_status status = gda_host_request_test(peer, &moves[freed]);
        if (status != GDA_PENDING) {
            check(status);
            freed++;
        }
    }
}

int main(void)
{
    gda_window_options on_host = {sizeof on_host, .bytes = PAGES * PAGE, .flags = GDA_WINDOW_HOST};
    gda_window *cache, *mirror;
    gda_comm *comm;
    int wrong = 0;

    check(gda_job_join(NULL, &comm));
    if (gda_comm_size(comm) != 2)
        check(gda_fail(GDA_ERR_INVALID, "start it as a job of 2 ranks"));
    check(gda_window_alloc(comm, PAGES * PAGE, &cache));
    check(gda_window_create(comm, &on_host, &mirror));
    gda_host_channel peer = {comm, 1 - gda_comm_rank(comm), 0};
    uint64_t *words = gda_window_base(mirror), each = PAGE / sizeof *words;

    if (gda_comm_rank(comm) == 0) {
        for (uint64_t i = 0; i < PAGES * each; i++)
            words[i] = i + 1;
        copy_all(comm, cache, mirror);
        send_pages(peer, cache);
    } else {
        /* Each signal says that one more request has all its pages. */
        check(gda_host_wait(peer, (gda_condition){.signal = 0, .value = REQUESTS},
                            GDA_DEFAULT_TIMEOUT));
        copy_all(comm, mirror, cache);
        for (uint64_t i = 0; i < PAGES * each; i++) {
            int request = (int)(i / each / PAGES_EACH), nth = (int)(i / each % PAGES_EACH);
            wrong += words[page_of(1, request, nth) * each + i % each] !=
                     page_of(0, request, nth) * each + i % each + 1;
        }
        printf("%d pages arrived, with %d wrong words\n", PAGES, wrong);
    }
    check(gda_job_leave(comm));
    return wrong != 0;
}
