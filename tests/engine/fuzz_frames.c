/* Feeds any bytes to a framer that has a get and a flush outstanding. */
#include "tests/engine/end.h"
#include "tests/fuzz/fuzz.h"

int LLVMFuzzerTestOneInput(const uint8_t *data, size_t size)
{
    struct end *end = end_open(0, 4096, size);
    struct gda_task get = {GDA_DO_GET, 0, &end->windows[size % 2], end->windows, .bytes = 16};

    gda_framer_post(end->framer, &end->endpoint, &get);
    gda_framer_post(end->framer, &end->endpoint, &(struct gda_task){.opcode = GDA_DO_FLUSH});
    end_feed(end, data, size);
    for (int idle = 0; idle < 8;) {
        bool busy = gda_framer_receive(end->framer);
        idle = gda_framer_send(end->framer) || busy ? 0 : idle + 1;
    }
    end_close(end);
    return 0;
}
