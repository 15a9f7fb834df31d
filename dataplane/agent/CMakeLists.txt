target_sources(gdactl-dataplane PRIVATE
  agent.c batches.c direct.c events.c gpu.c handshake.c mapped.c messages.c peers.c progress.c regions.c
  requests.c routes.c slots.c steps.c stream.c verbs.c)
