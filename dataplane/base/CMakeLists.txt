# What the libraries and the command all need from Linux. Each links its own copy.
add_library(dataplane-base STATIC
  clock.c error.c interfaces.c options.c socket.c sparse.c system.c thread.c)
target_link_libraries(dataplane-base PUBLIC dataplane-headers Threads::Threads)
