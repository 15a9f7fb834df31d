/* Who is connected to whom, and who maps whose memory. */
#ifndef DATAPLANE_TEAMS_H
#define DATAPLANE_TEAMS_H

#include "dataplane/comm.h"

/* Makes a link for each connected rank, and a digest of that set for the card. */
gda_status gda_list_peers(gda_comm *comm, const gda_comm_options *options, uint64_t *digest);

/* Collective. Finds by trying which ranks could share memory, into comm->host_of. */
gda_status gda_find_hosts(gda_comm *comm, gda_status mine);

/* Divides each host's ranks into teams, as the options allow; with `alone`, into teams of one. */
gda_status gda_form_teams(gda_comm *comm, bool alone);

#endif
