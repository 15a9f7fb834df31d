add_library(ctrl-server STATIC departures.c groups.c laggards.c membership.c rounds.c service.c thread.c)
target_link_libraries(ctrl-server PUBLIC ctrl-protocol)
