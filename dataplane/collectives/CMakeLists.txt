add_library(dataplane-policy STATIC policy.c)
target_link_libraries(dataplane-policy PUBLIC dataplane-headers)

target_sources(gdactl-dataplane PRIVATE activity.c trace.c arguments.c calls.c setup.c transfers.c)
