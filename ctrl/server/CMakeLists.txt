add_library(ctrl-server STATIC
  departures.c directory.c groups.c history.c laggards.c membership.c observer.c rounds.c
  service.c stragglers.c thread.c trace.c trace_events.c)
target_link_libraries(ctrl-server PUBLIC ctrl-protocol)
