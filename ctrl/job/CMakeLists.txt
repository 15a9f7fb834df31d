# The CLI and the tests share these with the library, which exports none of them.
add_library(ctrl-job STATIC exchange.c numbers.c settings.c wire.c)
target_include_directories(ctrl-job PUBLIC ../include)
target_link_libraries(ctrl-job PUBLIC dataplane-os gdactl-dataplane)

add_library(gdactl-ctrl SHARED join.c placement.c)
target_include_directories(gdactl-ctrl PUBLIC ../include)
target_link_libraries(gdactl-ctrl PUBLIC gdactl-dataplane PRIVATE ctrl-job ctrl-topology)
gda_shared_library(gdactl-ctrl exports.map)
