/* The host memory that a rank shares with those near it, and that its engine shares with its
 * kernels. */
#ifndef DATAPLANE_LOBBY_H
#define DATAPLANE_LOBBY_H

#include <stdalign.h>

#include <gdactl/dataplane.h>

#define GDA_MESSAGE 512
#define GDA_LETTERS 128U

/* A host message on its way. */
struct gda_letter {
    int32_t source;
    uint16_t channel, bytes;
    unsigned char data[GDA_MAX_MESSAGE];
};

struct gda_lobby {
    alignas(128) uint64_t alarm;
    alignas(128) uint64_t noted; /* the fault that the note explains */
    char note[GDA_MESSAGE];
    alignas(128) uint64_t adding; /* held by an engine that accumulates into this rank's GPU */
    uint64_t errand_failure;      /* the status of a kernel that failed at a call of the host */
    alignas(128) uint64_t sent;
    alignas(128) uint64_t taken;
    struct {
        alignas(64) uint64_t number; /* one more than its place in the order, once it is whole */
        struct gda_letter letter;
    } letters[GDA_LETTERS];
    alignas(128) uint64_t signals[]; /* GDA_FAR_SIGNALS for each track, where any is not mapped */
};

/* Any number of ranks may deliver at once, and one thread take. Both return false for "not now". */
bool gda_letter_deliver(struct gda_lobby *lobby, const struct gda_letter *letter);
bool gda_letter_take(struct gda_lobby *lobby, struct gda_letter *letter);

#endif
