/* Sub-communicators. */
#include "tests/engine/spy.h"

static void split_in_two(struct rank *self)
{
    gda_comm *part = self->comm, *same = NULL;
    int color = self->rank == 4 ? GDA_NO_COLOR : self->rank % 2;

    CHECK_FAILS(gda_comm_split(self->comm, self->rank == 1 ? -2 : 0, 0, &same), GDA_ERR_INVALID,
                "rank 1: gda_comm_split");
    MUST(gda_comm_split(self->comm, color, -self->rank, &part));
    MUST(gda_comm_split(self->comm, self->rank == 2, 7, &same));
    CHECK(gda_comm_rank(same) == (self->rank == 2 ? 0 : self->rank - (self->rank > 2)));
    CHECK((part == NULL) == (self->rank == 4));
    CHECK(!part || (gda_comm_size(part) == 2 && gda_comm_rank(part) == 1 - self->rank / 2));

    /* The parts outlive their parent, and one's error is not the others'. */
    MUST(gda_job_leave(self->comm));
    self->comm = NULL;
    if (part)
        MUST(spy_use(part));
    ranks_barrier();
    if (color == 1)
        gda_comm_abort(part, NULL);
    MUST(spy_use(same));
    CHECK((gda_comm_destroy(part) != GDA_OK) == (color == 1));
    MUST(gda_comm_destroy(same));
}

static void parts_are_numbered_by_key_and_live_their_own_lives(void)
{
    ranks_run((struct world){5, .body = split_in_two});
    ranks_run((struct world){5, split_in_two, .paths = GDA_PATH_TCP});
}

int main(int argc, char **argv)
{
    static const struct test tests[] = {TEST(parts_are_numbered_by_key_and_live_their_own_lives)};

    ranks_choose(&argc, &argv);
    return SUITE_RUN(argc, argv, tests);
}
