add_library(ctrl-server STATIC groups.c membership.c service.c thread.c)
target_link_libraries(ctrl-server PUBLIC ctrl-protocol)
